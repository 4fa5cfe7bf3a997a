"""Numbers classes by name, so that sites agree even if one lacks a class."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from twopfl_flwr.config.schema import MAX_CLASSES
from twopfl_flwr.data.images import UNLABELLED, Dataset
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.names import canonical


class UnknownClasses(TwopflError):
    def __init__(self, where: object, names: list[str], declared: Sequence[str]) -> None:
        super().__init__(
            f"{where} has classes that dataset.classes lacks: {listing(map(repr, names))}. "
            f"Rename them to one of {listing(map(repr, declared))}, or declare them."
        )
        self.count = len(names)


def unknown_classes(dataset: Dataset, classes: Sequence[str]) -> list[str]:
    known = set(map(canonical, classes))
    return [name for name in dataset.classes if canonical(name) not in known]


def renumber(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    """Turn labels into positions in `classes`, which must include all the data set's classes."""
    positions = {canonical(name): position for position, name in enumerate(classes)}
    # UNLABELLED, being -1, looks up the last entry.
    table = np.array([*(positions[canonical(name)] for name in dataset.classes), UNLABELLED])
    splits = {
        name: replace(part, labels=table[part.labels]) for name, part in dataset.splits.items()
    }
    return replace(dataset.with_splits(splits), classes=tuple(classes))


def check_count(classes: Sequence[str], where: object) -> None:
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise TwopflError(
            f"{where} has {len(classes)} distinct labels. Give it 2 to {MAX_CLASSES} classes."
        )
