"""Turns a client's images and targets into training batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from twopfl_flwr.config.schema import Recipe
from twopfl_flwr.data.images import Images, Integers
from twopfl_flwr.learning.augment import Augmentation, mix_up
from twopfl_flwr.learning.devices import pixel_budget
from twopfl_flwr.learning.network import to_tensor


@dataclass(frozen=True)
class Lesson:
    """What a client trains on in one round: true labels first, then pseudo-labels."""

    images: Images
    targets: Tensor  # One-hot, for MixUp to blend.
    distortion: NDArray[np.float64]  # Beyond the data set's own augmentation.
    true_labels: int
    label_worth: float

    def emphasis(self, balance: float) -> Tensor:
        """Each image's share of the draws. A `balance` of 1 draws every class equally often."""
        weights = torch.ones_like(self.targets[:, 0])
        weights[: self.true_labels] = self.label_worth
        classes = self.targets.argmax(1)
        # A doubtful pseudo-label of a rare class must not be drawn as often as a true one.
        totals = weights @ self.targets + self.label_worth
        weights = weights * totals[classes] ** -balance
        return weights / weights.sum()


def draw(shares: NDArray[np.floating], draws: int, rng: np.random.Generator) -> Integers:
    """Pick each image its share of the times, rounded up or down, in random order."""
    order = rng.permutation(len(shares))
    ends = np.cumsum(shares[order], dtype=np.float64)
    points = (np.arange(draws) + rng.random()) * (ends[-1] / draws)
    return rng.permutation(order[np.searchsorted(ends[:-1], points, side="right")])


def batches(
    lesson: Lesson,
    order: Integers,
    recipe: Recipe,
    augmentation: Augmentation,
    rng: np.random.Generator,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Several batches are prepared at once, to share the cost of each call into PyTorch."""
    device, size = lesson.targets.device, recipe.batch_size
    height, width, _ = lesson.images.shape
    block = size * max(1, 2 * pixel_budget(device) // (size * height * width))
    for start in range(0, len(order), block):
        picks = order[start : start + block]
        images = to_tensor(lesson.images[picks], device)
        if recipe.augment:
            images = augmentation(images, lesson.distortion[picks], rng)
        targets = lesson.targets[torch.from_numpy(picks).to(device)]
        images, targets = mix_up(images, targets, recipe.mixup, rng)
        yield from zip(images.split(size), targets.split(size), strict=True)
