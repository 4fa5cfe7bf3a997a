"""One client's data."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from twopfl_flwr.data import holdout
from twopfl_flwr.data.images import UNLABELLED, Dataset, Images, Integers, Labelled

# Given positions among a site's images and their pseudo-labels, counts the right ones.
Oracle = Callable[[Integers, Integers], int]


@dataclass(frozen=True)
class Site:
    name: str  # Seeds its draws.
    data: Dataset  # In `train`, the images with labels come first.
    # Its policy: a class with fewer images in a split is left out of what is measured on that.
    fewest_scored: float = 0
    fewest_validated: float = 0

    @classmethod
    def of(cls, name: str, data: Dataset) -> "Site":
        labelled_first = np.argsort(data.train.labels == UNLABELLED, kind="stable")
        return cls(name, data.with_splits(data.splits | {"train": data.train[labelled_first]}))

    @property
    def classes(self) -> int:
        return len(self.data.classes)

    @property
    def images(self) -> Images:
        return self.data.train.images

    @property
    def labels(self) -> Integers:
        labels = self.data.train.labels
        return labels[: np.count_nonzero(labels != UNLABELLED)]

    @property
    def unlabelled(self) -> Images:
        return self.images[len(self.labels) :]

    def usable(self, share: float, hold_out: bool = True) -> Integers:
        """The positions of the images that it may train on."""
        scored, held_out, _ = holdout.reserve(self.data, share)
        return holdout.outside(self.data.train, np.append(scored, held_out) if hold_out else scored)

    def held_out(self, share: float) -> Labelled:
        held_out = self.data.train[holdout.reserve(self.data, share).held_out]
        return enough(held_out, self.fewest_validated)

    @property
    def val(self) -> Labelled:
        return enough(self.data.val or self.data.train[:0], self.fewest_validated)

    def scored(self, share: float) -> list[Labelled]:
        return [enough(p, self.fewest_scored) for p in holdout.evaluation_split(self.data, share)]


def enough(part: Labelled, fewest: float) -> Labelled:
    """Without the classes that have fewer images. All of `part` are labelled."""
    return part[np.flatnonzero(np.bincount(part.labels)[part.labels] >= fewest)] if fewest else part
