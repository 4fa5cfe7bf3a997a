"""Tells a site's look from its class mix: the look is what no mix of the classes explains."""

from collections.abc import Iterable

import numpy as np

from twopfl_flwr.data.images import Integers
from twopfl_flwr.statistics import Declared, Floats, Statistic, Statistics

_FEWEST = 5  # Degrees of freedom, for the variance within a class.
SUMS = ("class_counts", "class_sums", "squares_within_classes", "degrees_of_freedom")


def declare_sums(classes: int, width: int, images: int, largest: float) -> Declared:
    """For a site with this many labelled images, each with `width` values up to `largest`."""
    return {
        "class_counts": Statistic(shape=(classes,), limit=images),
        "class_sums": Statistic(
            shape=(classes, width), limit=images * width * largest, signed=True
        ),
        "squares_within_classes": Statistic(shape=(width,), limit=images * width * largest**2),
        "degrees_of_freedom": Statistic(limit=images),
    }


def class_sums(chunks: Iterable[Floats], labels: Integers, classes: int, width: int) -> Statistics:
    """`chunks` have a row for each of `labels` between them."""
    counts, done = np.bincount(labels, minlength=classes), 0
    sums, squares = np.zeros((classes, width)), np.zeros(width)
    for chunk in chunks:
        np.add.at(sums, labels[done : done + len(chunk)], chunk)
        squares += np.square(chunk).sum(0)
        done += len(chunk)
    within = squares - (np.square(sums) / counts.clip(1)[:, None]).sum(0)
    return {
        "class_counts": counts * 1.0,
        "class_sums": sums,
        "squares_within_classes": within.clip(0),
        "degrees_of_freedom": np.array((counts - 1).clip(0).sum(), float),
    }


class ClassMix:
    """The federation's labelled images, from the total of the sites' `class_sums`."""

    def __init__(self, totals: Statistics, scale: Floats | float = 1) -> None:
        """Distances are taken after each value is multiplied by `scale`."""
        held = totals["class_counts"] > 0
        self._counts, self._scale = totals["class_counts"][held], scale
        self.shares = self._counts / self._counts.sum()
        self.means = totals["class_sums"][held] / self._counts[:, None]
        squares = (totals["squares_within_classes"] * np.square(scale)).sum()
        degrees = float(totals["degrees_of_freedom"])
        # If it is unknown, no site can be shown to differ.
        self.variance = float(squares / degrees) if squares and degrees >= _FEWEST else np.inf

    def nearest(self, mean: Floats) -> Floats:
        """The shares of the classes whose mix comes nearest to `mean`."""
        from scipy.optimize import nnls

        # With this column of ones, the solution is a multiple of the one that adds up to 1.
        gaps = np.column_stack([(self.means - mean) * self._scale, np.ones(len(self.means))])
        weights, _ = nnls(gaps.T, np.eye(1, gaps.shape[1], gaps.shape[1] - 1)[0])
        return np.asarray(weights / weights.sum())

    def unexplained(self, mean: Floats, images: int) -> tuple[float, float]:
        """The squared distance from `mean` to the nearest mix, and what sampling alone gives."""
        shares = self.nearest(mean)
        distance = np.square((mean - shares @ self.means) * self._scale).sum()
        return float(distance), self.variance * float(shares**2 @ (1 / self._counts) + 1 / images)
