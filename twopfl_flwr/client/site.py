"""One client's data."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from twopfl_flwr.data.images import UNLABELLED, Dataset, Images, Integers, Labelled, rank_in_class

_MAX_HELD_OUT = 250
# Given positions among the unlabelled images and their pseudo-labels, counts the right ones.
Marker = Callable[[Integers, Integers], int]


@dataclass(frozen=True)
class Site:
    name: str  # Seeds its draws.
    data: Dataset  # In `train`, the images with labels come first.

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

    def held_out(self, share: float) -> Integers:
        """Whole groups, spread evenly over the classes, but never the site's first of a class."""
        first = self.data.train.before_requests()
        positions = np.flatnonzero(first.labels != UNLABELLED)
        labels, (members, group_labels) = first.labels[positions], first[positions].grouping()
        spare = np.setdiff1d(members, members[rank_in_class(labels) == 0])
        by_class = spare[np.argsort(group_labels[spare], kind="stable")]
        wanted = min(share * len(labels), _MAX_HELD_OUT) * len(group_labels) / max(len(labels), 1)
        count = min(round(wanted), len(spare))
        chosen = by_class[(2 * np.arange(count) + 1) * len(spare) // (2 * max(count, 1))]
        return np.asarray(positions[np.isin(members, chosen)])

    def with_their_groups(self, positions: Integers) -> Integers:
        groups = self.data.train.groups
        return positions if groups is None else np.flatnonzero(np.isin(groups, groups[positions]))

    def exam(self, share: float) -> Labelled:
        """What scores a model here: a test split or else the held-out labels, kept out for good."""
        return self.data.train[self.held_out(share)] if self.data.test is None else self.data.test
