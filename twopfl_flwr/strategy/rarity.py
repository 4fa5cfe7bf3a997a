"""Keeps a rare class from fading away.

Pseudo-labels and unmixing both aim at accuracy, which a rare class hardly moves. Each round would
give a few more of its images to a common look-alike, until it is never predicted.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_RARE = 0.5  # Of the mean class's images.


def _rare(unlabelled: Floats, labels: list[int]) -> NDArray[np.bool_]:
    """A class without labels is left out, as nothing says which images are its own."""
    images = unlabelled + labels
    return np.asarray((images < _RARE * images.mean()) & (np.array(labels) > 0))


def upheld_totals(totals: Floats, before: Floats, labels: list[int]) -> tuple[float, ...] | None:
    """The totals with each rare class that shrank put back, or None if none did."""
    shrunk = _rare(totals, labels) & (totals < before)
    # No share may be nothing, as the clients' totals are scaled to them.
    return tuple(np.where(shrunk, before, totals).clip(min=0.5)) if shrunk.any() else None


def upheld_shift(shift: list[float], unlabelled: Floats, labels: list[int]) -> list[float]:
    """Unmixing may raise a rare class's logit, but not lower it against the others'."""
    rare = _rare(unlabelled, labels)
    others = np.mean(shift, where=~rare)
    upheld: list[float] = np.where(rare, np.maximum(shift, others), shift).tolist()
    return upheld
