"""Picks the images to label next: those that would help most, and a random sample to score on."""

from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from twopfl_flwr.data.images import UNLABELLED, Integers, Labelled, rank_in_class

LIST_LENGTH = 1000
_CANDIDATES = 10 * LIST_LENGTH
_FIRST_SCORE = 20  # Until a site has this many to score on, two rows in three are for that.
_SAMPLED_ONE_IN = 5


def choose(
    train: Labelled, probabilities: Tensor, features: Tensor, scored: int, rng: np.random.Generator
) -> list[tuple[int, bool]]:
    """Positions among the unlabelled images, and whether each is of the random sample.

    The site already has `scored` images to score on.
    """
    wanted = max(0, _FIRST_SCORE - scored)
    sample, others = _sample(train, wanted)
    if train.requested is not None:  # An image that was asked about and has no label stays so.
        is_new = ~train.requested[train.labels == UNLABELLED]
        sample, others = sample[is_new[sample]], others[is_new[others]]
    sampled, ranked = (
        sample.tolist(),
        others[rank(probabilities[others], features[others], rng)].tolist(),
    )
    listed: list[tuple[int, bool]] = []
    while (ranked or sampled) and len(listed) < LIST_LENGTH:
        row = len(listed)
        is_due = row % 3 > 0 if row < 1.5 * wanted else row % _SAMPLED_ONE_IN == _SAMPLED_ONE_IN - 1
        is_sample = bool(sampled) and (is_due or not ranked)
        listed.append(((sampled if is_sample else ranked).pop(0), is_sample))
    return listed


def _sample(train: Labelled, wanted: int) -> tuple[Integers, Integers]:
    """The random sample, and the images of all other patients.

    Its patients have no label yet, and are drawn by content, so that every list keeps to the same
    ones. A sample that avoided each earlier list's hard cases would flatter the model.
    """
    members, labels = replace(train, keys=train.digests).grouping()
    members, free = members[train.labels == UNLABELLED], np.flatnonzero(labels == UNLABELLED)
    usual = min(len(free), LIST_LENGTH) // _SAMPLED_ONE_IN
    is_drawn = np.isin(members, free[: min(wanted + usual, len(free) // 2)])
    drawn = np.flatnonzero(is_drawn)
    drawn = drawn[np.argsort(train.digests[train.labels == UNLABELLED][drawn], kind="stable")]
    # One image of each patient comes before a second of any.
    order = np.lexsort((members[drawn], rank_in_class(members[drawn])))
    return drawn[order], np.flatnonzero(~is_drawn)


def rank(probabilities: Tensor, features: Tensor, rng: np.random.Generator) -> list[int]:
    """Draw doubtful images that are unlike those drawn so far, as k-means++ draws its centres.

    Doubt alone would fill the list with near-copies from the hardest pair of classes.
    """
    best, second = probabilities.topk(2).values.T
    doubt, candidates = (1 - best + second).topk(min(_CANDIDATES, len(best)))
    points = F.normalize(features[candidates] - features.mean(0))
    distances = np.full(len(points), 2.0)
    appeal = doubt.double().numpy() ** 4 + 1e-30
    order = []
    for _ in range(min(LIST_LENGTH, len(points))):
        weights = appeal * distances
        order.append(pick := rng.choice(len(points), p=weights / weights.sum()))
        appeal[pick] = 0
        distances = np.minimum(distances, (1 - points @ points[pick]).clamp_(min=1e-6).numpy())
    positions: list[int] = candidates[order].tolist()
    return positions
