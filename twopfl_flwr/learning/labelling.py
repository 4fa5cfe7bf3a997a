"""Pseudo-labelling: from a model's outputs to class probabilities, and on to targets."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from twopfl_flwr.config.schema import Labelling
from twopfl_flwr.data.images import Images
from twopfl_flwr.learning.network import Network

# Neighbours are sought within groups of this size, so that time grows with the images, not faster.
_NEIGHBOURHOOD = 4096
_SHARE_ITERATIONS = 20


def class_probabilities(
    network: Network, images: Images, settings: Labelling, mirror: bool, bias: Tensor
) -> Tensor:
    logits, features = network.infer(images)
    if mirror and settings.mirror_view:
        other_logits, other_features = network.infer(images, mirrored=True)
        logits, features = (logits + other_logits) / 2, features + other_features
    probabilities = (logits / settings.calibration + bias).softmax(1)
    if settings.neighbours:
        probabilities = consult_neighbours(probabilities, features, settings.neighbours)
    return fit_class_shares(probabilities) if settings.fit_shares else probabilities


def consult_neighbours(probabilities: Tensor, features: Tensor, neighbours: int) -> Tensor:
    """Average each image's probabilities with those of the images most like it."""
    groups = math.ceil(len(features) / _NEIGHBOURHOOD)
    smoothed = probabilities.clone()
    for group in range(groups):
        own, points = probabilities[group::groups], F.normalize(features[group::groups])
        # A small client's nearest images are not near, and may well be of another class.
        if count := min(neighbours, len(own) // 50):
            nearest = torch.cat(
                [(rows @ points.T).topk(count + 1).indices for rows in points.split(512)]
            )
            smoothed[group::groups] = (own + own[nearest].mean(1)) / 2
    return smoothed


def fit_class_shares(probabilities: Tensor) -> Tensor:
    """Estimate this client's class shares by EM, and weigh the probabilities by them."""
    weighted = probabilities
    for _ in range(_SHARE_ITERATIONS):
        weighted = reweigh(probabilities, weighted.sum(0))
    return weighted


def reweigh(probabilities: Tensor, class_counts: Tensor) -> Tensor:
    return F.normalize(probabilities * (class_counts + 1), p=1)


def accept(probabilities: Tensor, thresholds: list[float]) -> Tensor:
    """Whether each image's confidence reaches the φ of its predicted class."""
    confidence, predicted = probabilities.max(1)
    return confidence >= probabilities.new_tensor(thresholds)[predicted]


def sharpen(probabilities: Tensor, temperature: float) -> Tensor:
    """Training targets. Temperature 0 gives hard labels."""
    if temperature:
        return (probabilities.log() / temperature).softmax(1)
    return F.one_hot(probabilities.argmax(1), probabilities.shape[1]).float()


def histogram(probabilities: Tensor, bins: int) -> list[list[int]]:
    """Counts by predicted class and confidence."""
    classes = probabilities.shape[1]
    confidence, predicted = probabilities.max(1)
    cells = predicted * bins + (confidence * bins).long().clamp(0, bins - 1)
    counts: list[list[int]] = cells.bincount(minlength=classes * bins).view(classes, bins).tolist()
    return counts
