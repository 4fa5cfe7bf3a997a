"""Tunes φ, the confidence that a pseudo-label needs, from the pseudo-labels' own confidences."""

import numpy as np
from torch import Tensor

from twopfl_flwr.statistics import Floats

BINS = 20
_EDGES = np.arange(BINS) / BINS


def histogram(probabilities: Tensor) -> Floats:
    """A client's counts by predicted class and confidence."""
    classes = probabilities.shape[1]
    confidence, predicted = probabilities.max(1)
    cells = predicted * BINS + (confidence * BINS).long().clamp(0, BINS - 1)
    return cells.bincount(minlength=classes * BINS).view(classes, BINS).double().cpu().numpy()


def tune(histogram: Floats, low: float, high: float) -> list[float]:
    """Each class rejects as many of its least confident images as it expects to have wrong.

    A fixed φ would starve a class that the model doubts, and keep the errors of the others.
    """
    errors = (histogram * (1 - _EDGES - 0.5 / BINS)).sum(1, keepdims=True)
    below = histogram.cumsum(1) - histogram
    phis: list[float] = ((below < errors) * _EDGES).max(1).clip(low, high).tolist()
    return phis
