"""Tells whether pseudo-labels do harm, by a paired test on the held-out labels.

Each client remembers which of its held-out images the model had right before any pseudo-label, and
sends only how many of them have changed.
"""

import math

import numpy as np
from numpy.typing import NDArray

from twopfl_flwr.statistics import Floats

# Accuracy on the labelled clients' class mix can dip by this much while the model improves on all.
_MARGIN = 0.02
_FALSE_ALARMS = 0.05  # In a whole run.


def changes(before: NDArray[np.bool_], now: NDArray[np.bool_]) -> Floats:
    """How many images the model has lost, how many gained, and how many neither."""
    return np.array([(before & ~now).sum(), (now & ~before).sum(), (before == now).sum()], float)


def shows_harm(changes: Floats, tests: int) -> bool:
    """McNemar's exact test for a fall beyond the margin, with Bonferroni's correction."""
    lost, gained = int(changes[0]) - math.ceil(_MARGIN * changes.sum()), int(changes[1])
    if lost <= gained:
        return False
    from scipy.special import bdtr

    return bool(bdtr(gained, lost + gained, 0.5) < _FALSE_ALARMS / max(tests, 1))
