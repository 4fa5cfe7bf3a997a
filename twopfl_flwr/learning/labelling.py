"""Pseudo-labelling: from a model's outputs to class probabilities, and on to counts."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from twopfl_flwr.config.schema import Labelling

# Neighbours are sought within groups of this size, so that time grows with the images, not faster.
_NEIGHBOURHOOD = 4096
_HOPS, _NEIGHBOURS_SAY = 3, 0.7
# Added to every class total, so that a class is not ruled out on a few images' evidence.
_PRIOR_COUNT = 20
_PRIOR_SHARE = 0.1  # Of the mean class, so that a large client does not rule one out either.
_SHARE_ITERATIONS = 10
_ANCHOR_ITERATIONS, _STIFFNESS = 30, 2


def refine(
    logits: Tensor, features: Tensor, settings: Labelling, anchor: list[float] | None
) -> Tensor:
    """Class probabilities for all of a client's unlabelled images, which inform each other."""
    probabilities = logits.softmax(1)
    if anchor:
        probabilities = hold_class_totals(probabilities, logits.new_tensor(anchor))
    elif settings.fit_shares:
        probabilities = fit_class_shares(probabilities)
    return consult_neighbours(probabilities, features, settings.neighbours)


def consult_neighbours(probabilities: Tensor, features: Tensor, neighbours: int) -> Tensor:
    """Spread probabilities between images that the model sees as alike."""
    groups = math.ceil(len(features) / _NEIGHBOURHOOD)
    smoothed = probabilities.clone()
    for group in range(groups):
        own, points = probabilities[group::groups], features[group::groups]
        # A small client's nearest images are not near, and may well be of another class.
        if count := min(neighbours, len(own) // 50):
            nearest, say = _mutual_neighbours(points, count)
            spread = own
            for _ in range(_HOPS):
                heard = F.embedding_bag(nearest, spread, mode="sum", per_sample_weights=say)
                spread = own.lerp(heard, _NEIGHBOURS_SAY)
            smoothed[group::groups] = spread
    return smoothed


def _mutual_neighbours(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each point's nearest, itself among them, and their say: none, unless it is among theirs.

    Otherwise a scattered class is outvoted by whichever crowd lies closest.
    """
    points = F.normalize(points - points.mean(0))
    nearest = torch.cat([(rows @ points.T).topk(count + 1).indices for rows in points.split(512)])
    positions = torch.arange(len(points), device=points.device)
    mutual = (nearest[nearest] == positions[:, None, None]).any(2)
    # Among many exact copies a point may not find itself, and then it hears them all.
    mutual |= ~mutual.any(1, keepdim=True)
    return nearest, F.normalize(mutual.to(points), p=1)


def fit_class_shares(probabilities: Tensor) -> Tensor:
    """Estimate this client's class shares by EM, and weigh the probabilities by them."""
    weighted = probabilities
    for _ in range(_SHARE_ITERATIONS):
        weighted = reweigh(probabilities, _class_totals(weighted))
    return weighted


def hold_class_totals(probabilities: Tensor, anchor: Tensor) -> Tensor:
    """Weigh the classes so that their totals stay near `anchor`.

    The pull is a spring, not a wall: doubtful images yield to it, and confident ones do not.
    """
    bias = torch.zeros_like(anchor)
    for _ in range(_ANCHOR_ITERATIONS):
        weighted = reweigh(probabilities * bias.softmax(0), anchor)
        shortfall = ((anchor + _PRIOR_COUNT) / (_class_totals(weighted) + _PRIOR_COUNT)).log()
        bias += (_STIFFNESS * shortfall - bias) / (2 * _STIFFNESS + 1)
    return weighted


def _class_totals(probabilities: Tensor) -> Tensor:
    # Counting sharpened labels stops a class that the model doubts from draining away.
    return F.normalize(probabilities**3, p=1).sum(0)


def reweigh(probabilities: Tensor, class_counts: Tensor) -> Tensor:
    prior = _PRIOR_COUNT + _PRIOR_SHARE * class_counts.mean()
    return F.normalize(probabilities * (class_counts + prior), p=1)


def accept(probabilities: Tensor, thresholds: list[float]) -> Tensor:
    """Whether each image's confidence reaches the φ of its predicted class."""
    confidence, predicted = probabilities.max(1)
    return confidence >= probabilities.new_tensor(thresholds)[predicted]


def histogram(probabilities: Tensor, bins: int) -> list[list[int]]:
    """Counts by predicted class and confidence."""
    classes = probabilities.shape[1]
    confidence, predicted = probabilities.max(1)
    cells = predicted * bins + (confidence * bins).long().clamp(0, bins - 1)
    counts: list[list[int]] = cells.bincount(minlength=classes * bins).view(classes, bins).tolist()
    return counts


def contests(logits: Tensor, largest_lead: int) -> list[tuple[int, int, int, int]]:
    """Counts by predicted class, runner-up and the lead of the one over the other."""
    values, classes = (part.cpu().numpy() for part in logits.topk(2))
    leads = np.rint(values[:, 0] - values[:, 1]).clip(0, largest_lead).astype(int)
    rows, counts = np.unique(np.column_stack([classes, leads]), axis=0, return_counts=True)
    return list(map(tuple, np.column_stack([rows, counts]).tolist()))
