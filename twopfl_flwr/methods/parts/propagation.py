"""Label propagation (Zhou et al., 2004) among a client's images, in the model's feature space."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

# Neighbours are sought within groups of this size, so that time grows with the images, not faster.
_GROUP = 4096
_ITERATIONS, _NEIGHBOURS_WEIGHT = 3, 0.7


def propagate(probabilities: Tensor, features: Tensor, neighbours: int) -> Tensor:
    groups = math.ceil(len(features) / _GROUP)
    smoothed = probabilities.clone()
    for group in range(groups):
        own, points = probabilities[group::groups], features[group::groups]
        # A small client's nearest images are not near, and may well be of another class.
        if count := min(neighbours, len(own) // 50):
            nearest, weights = _mutual_neighbours(points, count)
            spread = own
            for _ in range(_ITERATIONS):
                mean = F.embedding_bag(nearest, spread, mode="sum", per_sample_weights=weights)
                spread = own.lerp(mean, _NEIGHBOURS_WEIGHT)
            smoothed[group::groups] = spread
    return smoothed


def _mutual_neighbours(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Mutual k-nearest neighbours and their normalised weights. A point is its own neighbour.

    With plain nearest neighbours, a scattered class is outvoted by the closest dense one.
    """
    points = F.normalize(points - points.mean(0))
    nearest = torch.cat([(rows @ points.T).topk(count + 1).indices for rows in points.split(512)])
    positions = torch.arange(len(points), device=points.device)
    mutual = (nearest[nearest] == positions[:, None, None]).any(2)
    # Among many exact copies a point may not find itself. It then takes all that it found.
    mutual |= ~mutual.any(1, keepdim=True)
    return nearest, F.normalize(mutual.to(points), p=1)
