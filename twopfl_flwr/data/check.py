"""`twopfl check`: what a site's data holds, and what is wrong with it."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twopfl_flwr.config.schema import MAX_CLASSES, client_type
from twopfl_flwr.data import cache, files
from twopfl_flwr.data.catalogue import Catalogue
from twopfl_flwr.data.images import UNLABELLED, Dataset
from twopfl_flwr.data.npz import read_npz
from twopfl_flwr.errors import DataProblems, listing
from twopfl_flwr.names import identity


@dataclass(frozen=True)
class Findings:
    dataset: Dataset | None
    sizes: Counter[tuple[int, int]]
    problems: list[str]  # These stop a run.
    notes: list[str]


def overview(path: Path) -> str:
    """One line, without decoding an image. Raises if the names or sheets show problems."""
    if files.is_npz(path):
        labels = read_npz(path).train.labels
        return _type_line(int((labels != UNLABELLED).sum()), len(labels))
    catalogue = Catalogue(path)
    if catalogue.problems:
        raise DataProblems(path, catalogue.problems)
    rows = zip(catalogue.splits, catalogue.labels, strict=True)
    train = [label for split, label in rows if split == "train"]
    return _type_line(sum(map(bool, train)), len(train))


def examine(path: Path, side: int | None, declared: Sequence[str] | None) -> Findings:
    if files.is_npz(path):
        dataset = read_npz(path)
        sizes = Counter({dataset.train.images.shape[:2]: sum(map(len, dataset.splits.values()))})
        if side:
            dataset = dataset.with_images(lambda images: files.resized(images, (side, side)))
        findings = Findings(dataset, sizes, [], [])
        unreadable: set[str] = set()
    else:
        catalogue = Catalogue(path)
        if not catalogue.files:
            return Findings(None, Counter(), catalogue.problems, catalogue.notes)
        size = (side, side) if side else files.default_size([catalogue])
        batch = cache.read_images(path, catalogue.files, catalogue.stamps, size)
        dataset = files.assemble(catalogue, batch)
        findings = Findings(
            dataset,
            Counter((height, width) for height, width in batch.sizes.tolist() if height),
            catalogue.problems + files.decode_problems(catalogue.files, batch.failures),
            catalogue.notes + list(filter(None, [files.left_out(catalogue, dataset)])),
        )
        findings.notes.extend(_folder_of_sites(catalogue))
        unreadable = {catalogue.files[position] for position in batch.failures}
    findings.problems.extend(_class_problems(dataset, declared))
    if len(dataset.classes) == 1:
        findings.notes.append(
            f"It has one class, {dataset.classes[0]!r}. If that is no class, call the folder "
            "unlabelled, or check the folder inside it."
        )
    findings.notes.extend(_duplicates(dataset, unreadable))
    return findings


def describe(findings: Findings) -> Iterator[str]:
    if dataset := findings.dataset:
        labels = dataset.train.labels
        yield _type_line(int((labels != UNLABELLED).sum()), len(labels))
        yield from _count_table(dataset)
        height, width, channels = dataset.train.images.shape
        sizes = (f"{w}×{h} ({count:,})" for (h, w), count in findings.sizes.most_common())
        yield f"Sizes: {listing(sizes)}"
        yield f"Read as {'grey' if channels == 1 else 'colour'} at {width}×{height}"
    yield from (f"Note: {note}" for note in findings.notes)
    yield from (f"Problem: {problem}" for problem in findings.problems)


def _type_line(labelled: int, images: int) -> str:
    kind = client_type(labelled, images - labelled)
    return f"Type {kind}: {labelled:,} of {images:,} training images have a label"


def _count_table(dataset: Dataset) -> Iterator[str]:
    names = ["(unlabelled)", *dataset.classes]
    counts = [
        np.bincount(part.labels + 1, minlength=len(names)) for part in dataset.splits.values()
    ]
    width = max(map(len, names))
    yield "  " + "Class".ljust(width) + "".join(f"{split:>10}" for split in dataset.splits)
    for row in [*range(1, len(names)), 0]:
        yield "  " + names[row].ljust(width) + "".join(f"{column[row]:>10,}" for column in counts)


def _folder_of_sites(catalogue: Catalogue) -> Iterator[str]:
    rows = zip(catalogue.files, catalogue.labels, strict=True)
    nested = {label for file, label in rows if file.count("/") > 1 and file.startswith(f"{label}/")}
    if nested:
        yield (
            f"{listing(sorted(nested))}: read as classes, though they hold folders. "
            "If they are sites, check each by itself."
        )


def _class_problems(dataset: Dataset, declared: Sequence[str] | None) -> Iterator[str]:
    if not len(dataset.train):
        yield "It has no training images. Put some outside val and test."
    if len(dataset.classes) > MAX_CLASSES:
        yield f"It has {len(dataset.classes):,} classes, over the limit of {MAX_CLASSES:,}."
    known = set(map(identity, declared or dataset.classes))
    for name in dataset.classes:
        if identity(name) not in known:
            yield f"The class {name!r} is not declared. Rename it, or have it declared."


def _duplicates(dataset: Dataset, unreadable: set[str]) -> Iterator[str]:
    """Images that are the same as read, and lie in different splits or have different labels."""
    copies = defaultdict(list)
    for split, part in dataset.splits.items():
        for row, (name, label) in enumerate(zip(part.images.names(), part.labels, strict=True)):
            if name not in unreadable:
                pixels = part.images[row : row + 1].pixels()
                shown = name if dataset.folder else f"{split} row {name}"
                copies[hashlib.sha256(pixels.data).digest()].append((split, label, shown))
    for same in copies.values():
        splits, labels, names = zip(*same, strict=True)
        if len(set(splits)) > 1:
            yield f"Duplicates across splits, which flatter the score: {listing(names)}."
        elif len(set(labels) - {UNLABELLED}) > 1:
            yield f"Duplicates with different labels: {listing(names)}."
