"""Ranks unlabelled images by how much a label for each would help."""

import numpy as np
from torch import Tensor
from torch.nn import functional as F

LIST_LENGTH = 1000
_CANDIDATES = 10 * LIST_LENGTH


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
