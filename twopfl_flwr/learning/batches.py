"""Turns a client's images and targets into training batches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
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
    targets: Tensor  # Class probabilities.
    true_labels: int
    label_worth: float

    def steps(self, recipe: Recipe) -> int:
        wanted = math.ceil(recipe.epochs * len(self.images) / recipe.batch_size)
        return min(max(wanted, recipe.min_steps), recipe.max_steps)

    def class_shares(self) -> Tensor:
        true, pseudo = self.targets[: self.true_labels], self.targets[self.true_labels :]
        totals = self.label_worth * true.sum(0) + pseudo.sum(0)
        return totals / totals.sum()

    def order(self, draws: int, rng: np.random.Generator) -> Integers:
        """Shuffled passes over each kind, mixed by weight. Passes wrap, so batches are full."""
        true_mass = self.label_worth * self.true_labels
        pseudo_labels = len(self.images) - self.true_labels
        is_true = rng.permutation(draws) < round(draws * true_mass / (true_mass + pseudo_labels))
        order = np.empty(draws, np.int64)
        order[is_true] = _passes(self.true_labels, is_true.sum(), rng)
        order[~is_true] = self.true_labels + _passes(pseudo_labels, (~is_true).sum(), rng)
        return order


def _passes(size: int, draws: int, rng: np.random.Generator) -> Integers:
    repeats = math.ceil(draws / max(size, 1))
    return rng.permuted(np.tile(np.arange(size), (repeats, 1)), axis=1).ravel()[:draws]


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
            images = augmentation(images, recipe.strong * (picks >= lesson.true_labels), rng)
        targets = lesson.targets[torch.from_numpy(picks).to(device)]
        images, targets = mix_up(images, targets, recipe.mixup, rng)
        yield from zip(images.split(size), targets.split(size), strict=True)
