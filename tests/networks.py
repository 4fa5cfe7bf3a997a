"""Networks as users write them."""

import random

import numpy as np
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, channels, num_classes, width=4):
        super().__init__()
        self.fixed = nn.Conv2d(channels, 2, 1).requires_grad_(False)
        self.conv = nn.Conv2d(2, width, 3)
        self.drop = nn.Dropout(0.3)
        self.out = nn.Linear(width * 36, num_classes)

    def forward(self, images):
        maps = self.conv(self.fixed(images)).relu()
        return self.out(self.drop(maps.view(len(maps), -1)))


class Masking(nn.Linear):
    """Fails under autocast, where its logits and its blank are of different types."""

    def __init__(self, channels, classes):
        super().__init__(channels, classes)

    def forward(self, images):
        logits = super().forward(images.mean((2, 3)))
        kept, positive = images.new_zeros(logits.shape), logits > 0
        kept[positive] = logits[positive]
        return kept


class Linear(nn.Linear):
    def __init__(self, classes):
        super().__init__(64, classes)

    def forward(self, images):
        return super().forward(images.flatten(1))


class Shuffled(Linear):
    """Random constants of every kind, and a weight that is derived from one."""

    def __init__(self, classes):
        super().__init__(classes)
        self.register_buffer("order", torch.randperm(64))
        self.register_buffer("first", self.order[0].float())
        self.register_buffer("gain", torch.rand(64), persistent=False)
        self.offset = torch.from_numpy(np.random.rand(64)).float() + random.random()

    def forward(self, images):
        return super().forward(images.flatten(1)[:, self.order] * self.gain + self.offset)


class Tracking(Linear):
    """Updates its state in every way, even in evaluation."""

    def __init__(self, classes):
        super().__init__(classes)
        self.norm = nn.BatchNorm2d(1, momentum=None)
        self.register_buffer("mean", torch.tensor(0.0))
        self.register_buffer("peak", torch.tensor(0.0))
        self.register_buffer("steps", torch.tensor(0))
        self.calls = 0

    def forward(self, images):
        self.mean = 0.9 * self.mean + 0.1 * images.mean()
        self.peak.data = self.peak.maximum(images.max())
        self.steps = self.steps + 1
        self.calls += 1
        noise = random.random() + np.random.rand() + torch.rand(())
        return super().forward(self.norm(images) - self.mean + 0.01 * noise + 1 / self.calls)


class Returning(Linear):
    def __init__(self, classes, form):
        super().__init__(classes)
        self.form = form

    def forward(self, images):
        logits = super().forward(images)
        return {
            "alone": logits,
            "tuple": (logits, images),
            "auxiliary": (logits, -logits) if self.training else logits,
            "mapping": {"logits": logits},
            "last": (images, logits),
            "unnamed": {"out": logits},
        }[self.form]


class Growing(Linear):
    def __init__(self, classes, first):
        super().__init__(classes)
        self.register_buffer("mean", None if first is None else torch.tensor(first))

    def forward(self, images):
        if self.training:
            self.mean = images.mean((0, 1, 2))
        return super().forward(images)


class Projecting(nn.Linear):
    def __init__(self, classes):
        super().__init__(256, classes)
        self.fixed = nn.Parameter(torch.randn(64, 256) / 4, requires_grad=False)

    def forward(self, images):
        return super().forward((images.flatten(1) - 0.3) @ self.fixed)


class Drifting(Linear):
    def __init__(self, classes, every):
        super().__init__(classes)
        self.ema = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.every, self.calls = every, 0

    def forward(self, images):
        self.calls += 1
        if self.training and self.calls % self.every == 0:
            self.ema.data += 1
        return super().forward(images)
