"""Models that put a CUDA graph to the test."""

from dataclasses import dataclass

import torch
from timm.layers.drop import DropPath
from torch import Tensor, nn

from twopfl_flwr.learning.models import Classifier, ModelSpec


class Stateful(nn.Module):
    """As a user might write it: Python logic, a counter, a reassigned buffer and two outputs."""

    mean: Tensor
    steps: Tensor

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("order", torch.randperm(classes))
        self.body = nn.Sequential(nn.Conv2d(channels, 8, 7, 7), nn.BatchNorm2d(8, momentum=None))
        self.head = nn.LazyLinear(classes)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * images.mean()
            self.steps += 1
        features = self.body(images - self.mean).flatten(1)
        return self.head(features)[:, self.order] * (0.5 if self.steps > 1 else 1), features


class Dropping(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Dropout(0.3), DropPath(0.3))


class Counting(nn.Module):
    """Can be captured, but then repeats one step's choice for ever."""

    calls = 0

    def forward(self, features: Tensor) -> Tensor:
        self.calls += 1
        return features.roll(self.calls, 1)


class Reading(Dropping):
    """Cannot be captured, as it reads a value back."""

    def forward(self, features: Tensor) -> Tensor:
        dropped: Tensor = super().forward(features)  # type: ignore[no-untyped-call]
        return dropped / max(1, dropped.max().item())


@dataclass(frozen=True)
class WithLayer(ModelSpec):
    """A built-in model with one more layer before its head."""

    layer: type[nn.Module] = nn.Identity

    def build(self, pretrained: bool = False, seed: int = 0) -> Classifier:
        model = super().build(pretrained, seed)
        model.head = nn.Sequential(self.layer(), model.head)
        return model
