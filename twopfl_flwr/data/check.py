"""`twopfl check`: reads data as a run would, and says what it holds and what is wrong with it."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from twopfl_flwr.config.compose import compose, quoted
from twopfl_flwr.config.schema import DatasetSettings, client_type
from twopfl_flwr.data import scales, sites, tree
from twopfl_flwr.data.batch import Batch
from twopfl_flwr.data.catalogue import Catalogue
from twopfl_flwr.data.declaration import NAME
from twopfl_flwr.data.files import Source, open_source
from twopfl_flwr.data.findings import Findings
from twopfl_flwr.data.holdout import check_scorable, evaluation_split
from twopfl_flwr.data.images import UNLABELLED, Dataset, Labelled
from twopfl_flwr.data.sources import for_simulation
from twopfl_flwr.errors import DataProblems, TwopflError, listing


class Check(Findings):
    """`as_sites` says whether `root` is a folder of sites. If None, its layout decides."""

    def __init__(
        self, root: Path, side: int | None, classes: Sequence[str] | None, as_sites: bool | None
    ) -> None:
        self.root, self.all_problems, self.notes = root, list[str](), list[str]()
        self.datasets: dict[Path, Dataset] = {}
        self._sizes: dict[Path, Counter[tuple[int, int]]] = {}
        self._open = cache(open_source)  # Detecting the layout and reading it share one scan.
        defaults = compose(["dataset=sites"])
        settings = defaults.dataset.but(
            root=str(root), size=side, classes=classes and tuple(classes)
        )
        self.is_federation = _holds_sites(settings, self._open) if as_sites is None else as_sites
        if not side:  # The size that a run would use, which so finds the images decoded.
            source = "sites" if self.is_federation else "files"
            as_run = compose([f"dataset={source}", f"dataset.root={quoted(str(root))}"])
            settings = settings.but(size=as_run.dataset.size)
        try:
            if self.is_federation:
                self._read_sites(settings, defaults.recipe.hold_out)
            else:
                self._read_site(settings)
        except TwopflError as error:
            self.refuse(error)
        for path, dataset in self.datasets.items():
            for note in _notes(dataset):
                self.note(path, note)

    def note(self, path: Path, note: str) -> None:
        self.notes.append(self._where(path) + note)

    def problems(self, path: Path, problems: Sequence[str]) -> None:
        for problem in problems:
            self.refuse(TwopflError(self._where(path) + problem))

    def refuse(self, error: TwopflError) -> None:
        self.all_problems.append(str(error))
        self.no_problems = False

    def decoded(self, path: Path, batch: Batch) -> None:
        self._sizes[path] = Counter(map(tuple, batch.metadata["size"][batch.is_image].tolist()))

    def describe(self) -> Iterator[str]:
        if self.is_federation:
            yield "Read as a folder of sites, for dataset=sites. If it is one site, add --no-sites."
        for path, dataset in self.datasets.items():
            yield ("\n" * self.is_federation + self._where(path)) + _type_line(dataset)
            yield from _count_table(dataset)
            if sizes := self._sizes.get(path):
                yield f"Sizes: {listing(f'{w}×{h} ({n:,})' for (h, w), n in sizes.most_common())}"
            height, width, channels = dataset.train.images.shape
            yield f"Read as {'grey' if channels == 1 else 'colour'} at {width}×{height}"
            if dataset.scale:
                yield f"Values from {scales.span(dataset.scale)} become black to white"
        yield from (f"Note: {note}" for note in self.notes)
        yield from (f"Problem: {problem}" for problem in self.all_problems)

    def as_json(self) -> bytes:
        counts = {path: _counts(data, data.train) for path, data in self.datasets.items()}
        classes = next((dataset.classes for dataset in self.datasets.values()), ())

        def summary(row: Sequence[int]) -> dict[str, object]:
            return {"classes": dict(zip(classes, row[1:], strict=True)), "unlabelled": row[0]}

        whole = summary(np.sum(list(counts.values()) or [[0]], 0).tolist())
        whole |= {"problems": self.all_problems, "notes": self.notes}
        if self.is_federation:
            whole["sites"] = {path.name: summary(row) for path, row in counts.items() if any(row)}
        return json.dumps(whole, indent=1).encode()

    def _where(self, path: Path) -> str:
        return "" if path == self.root else f"{path.name}: "

    def _read_site(self, settings: DatasetSettings) -> None:
        source = open_source(self.root)
        dataset = self.datasets[self.root] = sites.read_site(self.root, settings, self, source)
        try:
            if self.no_problems:
                for_simulation(dataset, source, settings)
        except TwopflError as error:
            self.notes.append(f"It can be one of several sites, but not dataset=files: {error}")

    def _read_sites(self, settings: DatasetSettings, hold_out: float) -> None:
        found, paths = sites.read_sites(settings, self, self._open), sites.site_paths(settings)
        self.datasets = {paths[name]: dataset for name, dataset in found.members.items()}
        if found.server.test and (test := sites.test_path(settings)):
            self.datasets[test] = found.server
        if self.no_problems:
            splits = (evaluation_split(data, hold_out) for data in found.members.values())
            check_scorable(found.server, (len(part) for parts in splits for part in parts))


def overview(path: Path) -> str:
    """A one-line summary, without decoding an image. Raises if names or sheets have problems."""
    if isinstance(source := open_source(path), Dataset):
        return _type_line(source)
    # The job's classes are not known yet, so accept any label in a label-next list.
    if problems := source.problems(set(source.labels)):
        raise DataProblems(path, problems)
    rows = zip(source.splits, source.labels, strict=True)
    train = [label for split, label in rows if split == "train"]
    return _type_of(sum(map(bool, train)), len(train))


def _holds_sites(settings: DatasetSettings, opener: Callable[[Path], Source]) -> bool:
    """Whether the root looks like a folder of sites: some entry is a labelled data set itself."""
    try:
        paths = sites.site_paths(settings)
    except TwopflError:
        return False
    if len(paths) + bool(sites.test_path(settings)) < 2 or any(map(tree.split_in, paths)):
        return False
    for name, path in paths.items():
        if not path.is_dir() or (path / NAME).exists():
            return True
        if not tree.is_filler(name):
            with suppress(TwopflError):
                site = opener(path)
                if not isinstance(site, Catalogue) or not site.files:
                    continue
                if site.has_sheet or (site.classes[1:] and not site.problems()):
                    return True
    return False


def _counts(dataset: Dataset, part: Labelled) -> list[int]:
    """The number of unlabelled images, then of images in each class."""
    counts: list[int] = np.bincount(part.labels + 1, minlength=len(dataset.classes) + 1).tolist()
    return counts


def _type_line(dataset: Dataset) -> str:
    labels = dataset.train.labels
    return _type_of(int((labels != UNLABELLED).sum()), len(labels))


def _type_of(labelled: int, images: int) -> str:
    if not images:
        return "No training images"
    kind = client_type(labelled, images - labelled)
    return f"Type {kind}: {labelled:,} of {images:,} training images have a label"


def _count_table(dataset: Dataset) -> Iterator[str]:
    names = ["(unlabelled)", *dataset.classes]
    counts = [_counts(dataset, part) for part in dataset.splits.values()]
    width = max(map(len, names))
    yield "  " + "Class".ljust(width) + "".join(f"{split:>10}" for split in dataset.splits)
    for row in [*range(1, len(names)), 0]:
        yield "  " + names[row].ljust(width) + "".join(f"{column[row]:>10,}" for column in counts)


def _notes(dataset: Dataset) -> Iterator[str]:
    if dataset.repeats:
        yield (
            f"{dataset.repeats:,} validation or test images repeat a training image or patient, "
            "so are left out."
        )
    if len(dataset.classes) == 1:
        yield (
            f"It has one class, {dataset.classes[0]!r}. If that is no class, write "
            f"class_folder = 0 in {NAME}."
        )
    train, copies = dataset.train, defaultdict[int, dict[int, str]](dict)
    assert train.links is not None
    rows = zip(train.links[:, 0].tolist(), train.labels.tolist(), train.images.names(), strict=True)
    for digest, label, name in rows:
        if label != UNLABELLED:
            copies[digest][label] = name
    if conflicts := [" and ".join(names.values()) for names in copies.values() if len(names) > 1]:
        yield f"Copies with different labels: {listing(conflicts)}."
