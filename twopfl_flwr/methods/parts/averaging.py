"""Averages client updates as they arrive."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np
from numpy.typing import NDArray

from twopfl_flwr.messages import Weights
from twopfl_flwr.statistics import rounded


def weighted_mean(updates: Iterable[tuple[Weights, float, Hashable]]) -> Weights | None:
    """Of (weights, weight, group). Groups count equally. None if there is no update."""
    sums: dict[Hashable, NDArray[np.float64]] = {}
    totals: dict[Hashable, float] = defaultdict(float)
    for weights, weight, group in updates:
        weighted = rounded(np.multiply(weights, weight, dtype=np.float64))
        if group in sums:
            weighted += sums[group]
        sums[group] = weighted
        totals[group] += weight
    means = [weighted / totals[group] for group, weighted in sums.items()]
    return np.mean(means, axis=0).astype(np.float32) if means else None
