"""Averages client updates as they arrive."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from twopfl_flwr.messages import Weights


class Average:
    """Within a group, updates count by their mass; the groups then count equally."""

    def __init__(self) -> None:
        self._sums: dict[str, NDArray[np.float64]] = {}
        self._masses: dict[str, float] = defaultdict(float)

    def add(self, group: str, weights: Weights, mass: float) -> None:
        weighted = np.multiply(weights, mass, dtype=np.float64)
        if group in self._sums:
            weighted += self._sums[group]
        self._sums[group] = weighted
        self._masses[group] += mass

    def result(self) -> Weights | None:
        """None if nobody trained."""
        means = [total / self._masses[group] for group, total in self._sums.items()]
        return np.mean(means, axis=0).astype(np.float32) if means else None


def label_worth(label_share: float, labelled: int, unlabelled: int) -> float:
    """The weight of one true label, in pseudo-labels, that gives true labels `label_share`.

    It is set against all unlabelled images, not the accepted ones, so that a handful of
    accepted images has the say of a handful.
    """
    return max(1.0, label_share / (1 - label_share) * unlabelled / max(labelled, 1))
