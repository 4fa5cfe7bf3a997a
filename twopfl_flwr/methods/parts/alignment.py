"""Distribution alignment: keeps a client's pseudo-labels near its own class totals.

Left to feed on its own pseudo-labels, a model lets one class swallow its look-alikes within a few
rounds. So a client first estimates its class totals, and then lets them move only slowly. The
server corrects what all clients get wrong alike, and a client's own labels correct the rest.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from twopfl_flwr.data.images import Integers
from twopfl_flwr.statistics import Floats

# Added to every class total, so that a class is not ruled out on a few images' evidence.
_PRIOR_COUNT = 20
_PRIOR_SHARE = 0.1  # Of the mean class, so that a large client does not rule one out either.
_EM_ITERATIONS = 10
_ALIGNMENT_ITERATIONS, _STIFFNESS = 30, 2
_USUAL_GAP = 4  # Between a random sample and the rest, in units of the gap that chance gives.
_TEMPERING = 0.5


def estimate_totals(probabilities: Tensor) -> Floats:
    """A client's class totals, by EM on its class prior (Saerens et al., 2002)."""
    weighted = probabilities
    for _ in range(_EM_ITERATIONS):
        weighted = _with_prior(probabilities, _class_totals(weighted))
    return weighted.argmax(1).bincount(minlength=weighted.shape[1]).double().cpu().numpy()


def representativeness(labelled: Tensor, unlabelled: Tensor) -> float:
    """From 0 to 1: how much a client's labelled images look like a random sample, by the logits."""
    chance = torch.cat([labelled, unlabelled]).var(0).sum() * (
        1 / len(labelled) + 1 / len(unlabelled)
    )
    gap = float((labelled.mean(0) - unlabelled.mean(0)).square().sum() / (chance + 1e-12))
    return (_USUAL_GAP / max(gap, _USUAL_GAP)) ** 2


def toward_labels(totals: Floats, labels: Integers, trust: float, unlabelled: Tensor) -> Floats:
    """Move the totals toward the class shares of a client's own labels.

    They count by `trust`, and as far as their sampling error is below the model's error, which the
    logits of the `unlabelled` images suggest.
    """
    error = 1 - float(unlabelled.softmax(1).amax(1).mean())
    weight = trust * error**2 / (error**2 + 1 / len(labels))
    by_labels = np.bincount(labels, minlength=len(totals)) * totals.sum() / len(labels)
    return np.asarray(totals + weight * (by_labels - totals))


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


def factors(totals: Floats, predicted: Floats, known: Sequence[float] | None) -> list[float]:
    """On the server: what scales the sum of the clients' totals to the federation's class shares.

    Unless those are `known`, they are the model's summed probabilities, tempered as in CReST+ (Wei
    et al., 2021). No client can tell the model's bias toward a class from its own class mix.
    Without the tempering a rare class would fade a little each round.
    """
    by_class: list[float] = np.divide(known or (predicted + 1) ** _TEMPERING, totals + 1).tolist()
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
