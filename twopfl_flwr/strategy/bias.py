"""The class bias: a shift of the global model's logits, which training does not see.

When look-alike classes live at different clients, no client's loss says where the line between
them lies, and the average may all but lose a class. The true labels of all clients together do say.
"""

import numpy as np

from twopfl_flwr.strategy.tally import Tally

# Added to both sides of a ratio of weights, so that a few images move the bias little.
_PRIOR_WEIGHT = 2


def corrected(bias: list[float] | None, tally: Tally) -> list[float] | None:
    """One step toward giving each class its due. The next round measures it again."""
    due, given = tally.balance
    if not due.any():
        return bias
    step = np.log((due + _PRIOR_WEIGHT) / (given + _PRIOR_WEIGHT)).clip(-1, 1)
    # Nothing speaks for a class whose labels are all absent, so nothing may speak against it.
    shifted: list[float] = np.add(bias or 0, step * (due > 0)).tolist()
    return shifted
