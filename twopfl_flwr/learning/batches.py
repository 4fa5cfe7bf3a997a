"""Draws images for training, and cuts them into batches."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from twopfl_flwr.data.images import Integers
from twopfl_flwr.learning.trainer import Batch


def draw(shares: NDArray[np.floating], draws: int, rng: np.random.Generator) -> Integers:
    """Systematic sampling: each image comes its share of the times, rounded, in random order."""
    order = rng.permutation(len(shares))
    ends = np.cumsum(shares[order], dtype=np.float64)
    points = (np.arange(draws) + rng.random()) * (ends[-1] / draws)
    return rng.permutation(order[np.searchsorted(ends[:-1], points, side="right")])


def batches(
    order: Integers, size: int, at_once: int, prepare: Callable[[Integers], Batch]
) -> Iterator[Batch]:
    """`prepare` is given about `at_once` images, to share the cost of each call into PyTorch."""
    block = size * max(1, at_once // size)
    for start in range(0, len(order), block):
        tensors = prepare(order[start : start + block])
        for parts in zip(*(tensor.split(size) for tensor in tensors.values()), strict=True):
            yield dict(zip(tensors, parts, strict=True))
