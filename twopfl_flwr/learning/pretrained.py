"""model=pretrained: a linear head on tokens from several depths of a vision transformer.

Middle blocks know textures and the last one knows objects, so together they suit more kinds of
image than the last alone.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from twopfl_flwr.config.schema import Model
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.learning.backbones import Backbone
from twopfl_flwr.statistics import Floats, Statistics

_DEPTHS = (0.5, 0.75, 1)  # Of the blocks whose outputs are pooled.
_LAST_CLASS_TOKEN = 3  # Its weight. It is the one output that pretraining shaped directly.
_NORM = 20  # Of standardised features. With the learning rate, it sets how closely the head fits.


class Transformer(Backbone):
    """Gives, for each of `_DEPTHS`, the class token and the mean patch token."""

    def __init__(self, settings: Model, shape: tuple[int, int, int], pretrained: bool) -> None:
        self._tuned = settings.tuned_blocks
        super().__init__(settings, shape, pretrained)

    def encode(self, images: Tensor) -> Tensor:
        network = self.network
        return _pool(network.blocks, self._embed(images), 0, len(network.blocks))[0]

    def frozen_part(self, images: Tensor) -> Tensor:
        """With blocks to tune, their outputs are left at 0, and their input tokens follow."""
        blocks, tokens = self.network.blocks, self._embed(self.prepare(images))
        pooled, tokens = _pool(blocks[: len(blocks) - self._tuned], tokens, 0, len(blocks))
        return torch.cat([pooled, tokens.flatten(1)], 1) if self._tuned else pooled

    def _embed(self, images: Tensor) -> Tensor:
        from timm.models.vision_transformer import VisionTransformer

        network: Any = self.network
        if type(network) is not VisionTransformer or not network.has_class_token:
            raise TwopflError(
                "model=pretrained needs a plain vision transformer with a class token, such as "
                "vit_base_patch14_dinov2.lvd142m. For other backbones, use model=timm-frozen."
            )
        if self._tuned > len(network.blocks):
            raise TwopflError(f"Set model.tuned_blocks to {len(network.blocks)} or fewer.")
        tokens: Tensor = network.norm_pre(network._pos_embed(network.patch_embed(images)))
        return tokens.float()


class TunedBlocks(nn.Module):
    """Finishes what `frozen_part` began. Its weights are named as the whole transformer's are."""

    def __init__(self, whole: Transformer, count: int) -> None:
        super().__init__()
        blocks = whole.network.blocks
        self.features, self._depth, self._width = (
            whole.features,
            len(blocks),
            whole.network.embed_dim,
        )
        self.network: Any = nn.Module()
        self.network.blocks = nn.ModuleDict(
            {str(index): blocks[index] for index in range(len(blocks) - count, len(blocks))}
        )

    def forward(self, rows: Tensor) -> Tensor:
        rows, blocks = rows.flatten(1), self.network.blocks.values()
        tokens = rows[:, self.features :].unflatten(1, (-1, self._width))
        pooled, _ = _pool(blocks, tokens, self._depth - len(blocks), self._depth)
        return rows[:, : self.features] + pooled


class Standardise(nn.Module):
    """By the federation's mean and spread. BatchNorm would take out a site's class mix."""

    mean: Tensor
    scale: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))

    def fit(self, totals: Statistics) -> None:
        """To the number of `images`, and their features' `sum` and `squares`."""
        mean = totals["sum"] / totals["images"].clip(1)
        variance = (totals["squares"] / totals["images"].clip(1) - mean**2).clip(0)
        self._set(mean, _NORM * _weights(len(mean)) / np.sqrt(variance + 1e-6))

    def centre(self, mean: Floats) -> None:
        """On the mean of `to_unit_length`. Under noise, each feature's spread costs too much."""
        scale = _weights(len(mean))
        self._set(mean / scale, scale)

    def _set(self, mean: Floats, scale: Floats) -> None:
        self.mean.copy_(torch.from_numpy(mean))
        self.scale.copy_(torch.from_numpy(scale))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.scale


def to_unit_length(features: NDArray[Any]) -> Floats:
    """At most, as each token has been through a layer norm."""
    return np.asarray(features * _weights(features.shape[1]))


def _weights(features: int) -> Floats:
    weights = np.ones(features)
    weights[last_class_token(features)] = _LAST_CLASS_TOKEN
    return np.asarray(weights / np.linalg.norm(weights))


def last_class_token(features: int) -> slice:
    """Where it lies among this many pooled features."""
    width = features // (2 * len(_DEPTHS))
    return slice(features - 2 * width, features - width)


def _pool(
    blocks: Iterable[nn.Module], tokens: Tensor, done: int, depth: int
) -> tuple[Tensor, Tensor]:
    """Run `blocks`, which follow `done` others: the pooled outputs, and the last tokens."""
    wanted = [max(1, round(share * depth)) for share in _DEPTHS]
    pooled = [torch.zeros_like(tokens[:, :2]).flatten(1)] * len(wanted)
    for number, block in enumerate(blocks, done + 1):
        tokens = block(tokens)
        if number in wanted:
            normed = F.layer_norm(tokens, tokens.shape[2:])
            both = torch.cat([normed[:, 0], normed[:, 1:].mean(1)], 1)
            pooled = [both if at == number else old for at, old in zip(wanted, pooled, strict=True)]
    return torch.cat(pooled, 1), tokens
