"""Sites' data: one site's, a simulated federation's, and the server's test set."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from twopfl_flwr.config.compose import compose
from twopfl_flwr.config.schema import MAX_CLASSES, MAX_CLIENTS, DatasetSettings, Scale
from twopfl_flwr.data import decode, repeats, sheets
from twopfl_flwr.data.catalogue import Catalogue
from twopfl_flwr.data.classes import UnknownClasses, check_count, renumber, unknown_classes
from twopfl_flwr.data.declaration import NAME, Ambiguity, offer
from twopfl_flwr.data.files import Source, open_source, read_all
from twopfl_flwr.data.findings import Findings
from twopfl_flwr.data.holdout import NO_PATIENTS
from twopfl_flwr.data.images import UNLABELLED, Dataset, Images, Labelled
from twopfl_flwr.data.tree import SPLITS
from twopfl_flwr.data.walk import is_system_file
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.host import user_path
from twopfl_flwr.names import canonical, distinct


@dataclass(frozen=True)
class Sites:
    server: Dataset  # It has no training images, and may have no others.
    members: dict[str, Dataset]


def read_site(
    path: Path, settings: DatasetSettings, findings: Findings, source: Source | None = None
) -> Dataset:
    """Read one folder or .npz by itself. It may have no labels."""
    found = read_all({path: source or open_source(path)}, settings, findings, None)
    return _harmonised(found, settings, findings, None)[path]


def read_sites(
    settings: DatasetSettings, findings: Findings, opener: Callable[[Path], Source] = open_source
) -> Sites:
    paths, test = site_paths(settings), test_path(settings)
    sources = {path: opener(path) for path in [*paths.values(), *filter(None, [test])]}
    found = read_all(sources, settings, findings, test)
    if not settings.classes:
        _check_shared_classes(found, sources, findings)
    found = _harmonised(found, settings, findings, test)
    first = next(iter(found.values()))
    server = found.pop(test) if test in found else _empty(first.classes, first.train.images.shape)
    if not found:
        raise TwopflError(f"No site in {settings.path} has an image.")
    had_test = server.test is not None
    server, members = repeats.across_sites(server, list(found.values()))
    if had_test and not server.test:
        findings.refuse(_all_repeats(test))
    if findings.no_problems:
        check_learnable(members, list(sources.values()), settings.path)
    names = {path: name for name, path in paths.items()}
    return Sites(server, dict(zip(map(names.__getitem__, found), members, strict=True)))


def read_server(settings: DatasetSettings) -> Dataset:
    """A deployed server's data: the declared classes and size, and a test set if it has one."""
    classes, side = settings.declared()
    if not settings.test:
        return _empty(classes, (side, side, 1))
    path, findings = user_path(settings.test), Findings()
    found = read_all({path: open_source(path)}, settings, findings, path)
    return _harmonised(found, settings, findings, path)[path]


def read_labelled(path: Path, classes: Sequence[str], side: int, scale: Scale | None) -> Dataset:
    """One folder or .npz, to score a model of these classes on."""
    settings = compose(["dataset=sites"]).dataset
    settings = settings.but(classes=tuple(classes), size=side, common_scale=scale)
    data = read_all({path: open_source(path)}, settings, Findings(), path)[path]
    if unknown := unknown_classes(data, classes):
        raise TwopflError(
            f"{path} has classes that the model lacks: {listing(map(repr, unknown))}. Rename them "
            f"to one of {listing(map(repr, classes))}, or move them away."
        )
    return repeats.prepared(renumber(data, classes), format_1=False)


def site_paths(settings: DatasetSettings) -> dict[str, Path]:
    """In order of name. A folder called test is the server's."""
    test = user_path(settings.test).resolve() if settings.test else None
    paths = {
        name: path
        for name, path in _entries(settings).items()
        if not _is_test(name) and path.resolve() != test
    }
    if splits := [name for name in paths if name.casefold() in SPLITS]:
        raise TwopflError(
            f"{settings.path} holds {splits[0]}/, so it looks like one site's data. "
            "Use dataset=files, or give the folder above it."
        )
    if not 1 <= len(paths) <= MAX_CLIENTS:
        raise TwopflError(
            f"{settings.path} holds {len(paths)} sites. Give it a subfolder or an .npz file for "
            f"each of 1 to {MAX_CLIENTS:,} sites."
        )
    return paths


def test_path(settings: DatasetSettings) -> Path | None:
    if settings.test:
        return user_path(settings.test)
    entries = _entries(settings).items()
    return next((path for name, path in entries if _is_test(name)), None)


def check_learnable(datasets: Sequence[Dataset], sources: Sequence[Source], root: Path) -> None:
    classes = datasets[0].classes
    if all((data.train.labels == UNLABELLED).all() for data in datasets):
        hints = filter(None, (source.hint() for source in sources if isinstance(source, Catalogue)))
        fault = f"No training image in {root} has a label. Label some of each class."
        raise TwopflError("\n  ".join([fault, *itertools.islice(hints, 1)]))
    check_count(classes, root)


def _is_test(name: str) -> bool:
    return SPLITS.get(name.casefold()) == "test"


def _all_repeats(path: Path | None) -> TwopflError:
    return TwopflError(
        f"Every test image of {path} repeats a training image, or is of a training patient. "
        f"Test on others. {NO_PATIENTS}"
    )


def _entries(settings: DatasetSettings) -> dict[str, Path]:
    if not settings.root or not settings.path.is_dir():
        fault = f"There is no folder {settings.root}" if settings.root else "The sites need a path"
        raise TwopflError(f"{fault}. Set dataset.root to a folder with a subfolder a site.")
    entries = [path for path in settings.path.iterdir() if not is_system_file(path.name)]
    for path in entries:
        if path.suffix[1:].lower() in sheets.SUFFIXES | decode.SUFFIXES or path.name == NAME:
            raise TwopflError(f"{path} belongs to no site. Move it into a site's folder, or away.")
    found = [
        (path.name if path.is_dir() else path.stem, path)
        for path in entries
        if path.is_dir() or path.suffix.lower() == ".npz"
    ]
    if doubled := [name for name, count in Counter(name for name, _ in found).items() if count > 1]:
        raise TwopflError(f"{settings.path} has two sites called {doubled[0]}. Rename one.")
    return dict(sorted(found))


def _harmonised(
    found: dict[Path, Dataset], settings: DatasetSettings, findings: Findings, test: Path | None
) -> dict[Path, Dataset]:
    """Give all the same classes and channels, and prepare each for training or, `test`, scoring."""
    if not found:
        raise TwopflError("There is no image to train on.")
    own = [name for data in found.values() for name in data.classes]
    classes = list(settings.classes or distinct(own))
    if len(classes) > MAX_CLASSES:
        check_count(classes, listing(map(str, found)))
    for path, data in found.items():
        if unknown := unknown_classes(data, classes):
            findings.refuse(UnknownClasses(path, unknown, classes))
            classes += unknown
    channels = settings.channels or max(data.train.images.shape[2] for data in found.values())
    ready = {}
    for path, data in found.items():
        data = renumber(data, classes).with_channels(channels)
        if path == test:
            data = _as_test_set(data, path)
        elif not len(data.train) and findings.no_problems:
            findings.problems(path, ["It has no training images. Put some outside val and test."])
        ready[path] = repeats.prepared(data, settings.format_1)
        if data.test and not ready[path].test:
            findings.refuse(_all_repeats(path))
    return ready


def _check_shared_classes(
    datasets: dict[Path, Dataset], sources: dict[Path, Source], findings: Findings
) -> None:
    """Refuse a site that shares no class: its folders may be patients, or in another language."""
    holders = Counter(canonical(name) for dataset in datasets.values() for name in dataset.classes)
    labelled = {path: dataset.classes for path, dataset in datasets.items() if dataset.classes}
    for path, names in labelled.items():
        if len(labelled) > 1 and all(holders[canonical(name)] == 1 for name in names):
            problem = (
                f"It shares no class with the other sites; it has {listing(map(repr, names))}. "
                "Rename them, or list every class in dataset.classes."
            )
            if isinstance(source := sources[path], Catalogue):
                ambiguity = Ambiguity(f"{problem} They may not be classes at all.", class_folder=0)
                problem = offer(path, source.declared, [ambiguity])
            findings.problems(path, [problem])


def _as_test_set(dataset: Dataset, path: Path) -> Dataset:
    test = dataset.test or dataset.train.only_labelled()
    if not len(test):
        raise TwopflError(f"The test set {path} has no labels. Label it, or leave it out.")
    return replace(dataset, train=dataset.train[:0], test=test)


def _empty(classes: tuple[str, ...], shape: tuple[int, int, int]) -> Dataset:
    nothing = Labelled(Images.of(np.empty((0, *shape), np.uint8)), np.empty(0, np.int64))
    return repeats.prepared(Dataset(classes, nothing, None, None), False)
