"""Distribution alignment: keeps a client's pseudo-labels near its own class totals.

Left to feed on its own pseudo-labels, a model lets one class swallow its look-alikes within a few
rounds. So a client first estimates its class totals, and then lets them move only slowly.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from twopfl_flwr.statistics import Floats

# Added to every class total, so that a class is not ruled out on a few images' evidence.
_PRIOR_COUNT = 20
_PRIOR_SHARE = 0.1  # Of the mean class, so that a large client does not rule one out either.
_EM_ITERATIONS = 10
_ALIGNMENT_ITERATIONS, _STIFFNESS = 30, 2


def estimate_prior(probabilities: Tensor) -> Tensor:
    """Weigh them by the client's class prior, estimated by EM (Saerens et al., 2002)."""
    weighted = probabilities
    for _ in range(_EM_ITERATIONS):
        weighted = _with_prior(probabilities, _class_totals(weighted))
    return weighted


def align(probabilities: Tensor, totals: Tensor) -> Tensor:
    """Weigh the classes so that their totals come near `totals`.

    The constraint is soft: doubtful images change class for it, and confident ones do not.
    """
    bias = torch.zeros_like(totals)
    for _ in range(_ALIGNMENT_ITERATIONS):
        weighted = _with_prior(probabilities * bias.softmax(0), totals)
        shortfall = ((totals + _PRIOR_COUNT) / (_class_totals(weighted) + _PRIOR_COUNT)).log()
        bias += (_STIFFNESS * shortfall - bias) / (2 * _STIFFNESS + 1)
    return weighted


def factors(totals: Floats, shares: Sequence[float]) -> list[float]:
    """On the server: what scales the federation's class totals to the shares that are known."""
    by_class: list[float] = (np.array(shares) / (totals + 1)).tolist()
    return by_class


def rescale(totals: Floats, factors: list[float]) -> Floats:
    """At a client: one step of iterative proportional fitting, which the rounds repeat."""
    scaled = (totals + 0.5) * factors  # So that a class which it never predicted can grow.
    return np.asarray(scaled * totals.sum() / scaled.sum())


def _class_totals(probabilities: Tensor) -> Tensor:
    # Counting sharpened labels stops a class that the model doubts from draining away.
    return F.normalize(probabilities**3, p=1).sum(0)


def _with_prior(probabilities: Tensor, totals: Tensor) -> Tensor:
    prior = _PRIOR_COUNT + _PRIOR_SHARE * totals.mean()
    return F.normalize(probabilities * (totals + prior), p=1)
