"""What a finished model can say about unlabelled images: its guesses, and which to label next."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from twopfl_flwr.config.schema import Labelling
from twopfl_flwr.data.images import Images
from twopfl_flwr.learning.labelling import refine
from twopfl_flwr.learning.network import Network
from twopfl_flwr.seeding import generator

LIST_LENGTH = 1000
_CANDIDATES = 10 * LIST_LENGTH


@dataclass(frozen=True)
class Advice:
    probabilities: NDArray[np.float32]
    label_next: list[int]  # Positions, the most useful first.


def advise(network: Network, images: Images, settings: Labelling, seed: int) -> Advice:
    logits, features = network.infer(images)
    probabilities = refine(logits, features, settings, anchor=None)
    ranking = rank(logits.softmax(1).cpu(), features.cpu(), generator(seed, "label-next"))
    return Advice(probabilities.cpu().numpy(), ranking)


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
