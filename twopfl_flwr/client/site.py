"""One client's data."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from twopfl_flwr.data.images import Images, Integers, rank_in_class

_MAX_HELD_OUT = 250
# Given positions among the unlabelled images and their pseudo-labels, counts the right ones.
Marker = Callable[[Integers, Integers], int]


@dataclass(frozen=True)
class Site:
    name: str
    classes: int
    images: Images  # Those with labels come first.
    labels: Integers

    @property
    def unlabelled(self) -> Images:
        return self.images[len(self.labels) :]

    def held_out(self, share: float) -> Integers:
        """Labels spread evenly over the classes, but never the site's first of a class."""
        spare = np.flatnonzero(rank_in_class(self.labels) > 0)
        by_class = spare[np.argsort(self.labels[spare], kind="stable")]
        count = min(round(share * len(self.labels)), _MAX_HELD_OUT, len(spare))
        return by_class[(2 * np.arange(count) + 1) * len(spare) // (2 * max(count, 1))]
