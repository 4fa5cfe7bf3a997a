"""Pretrained backbones, by name through timm."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from twopfl_flwr.config.schema import Model
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.learning import backbone_files

Size = tuple[int, int]


class Backbone(nn.Module):
    """A timm model, with the interpolation, channels and normalisation of its pretraining."""

    mean: Tensor
    std: Tensor

    def __init__(self, settings: Model, shape: tuple[int, int, int], pretrained: bool) -> None:
        import timm

        super().__init__()
        name = str(settings.backbone).removeprefix("timm/")
        self.network = backbone_files.create(name, pretrained, settings.sha256)
        about = timm.get_pretrained_cfg(name)
        assert about is not None
        height, width, _ = shape
        least = settings.min_size or 1
        self._adapted = settings.adapt_input
        if self._adapted:
            self.size = _adapt(self.network, about, (height, width), least)
            self._mode = about.interpolation
        else:
            enlarged = _enlarged((height, width), (least, least))
            self.size = about.input_size[1:] if about.fixed_input_size else enlarged
            self._mode = "bilinear"
        for key, values in (("mean", about.mean), ("std", about.std)):
            self.register_buffer(key, torch.tensor(values).view(-1, 1, 1), persistent=False)
        try:
            with torch.no_grad():
                self.features: int = self.eval()(torch.zeros(1, 1, height, width)).shape[1]
        except (RuntimeError, AssertionError, ValueError) as error:
            side = about.input_size[1]
            raise TwopflError(
                f"{name} cannot take images of {self.size[1]}×{self.size[0]} pixels. It was "
                f"trained at {side}×{side}: set model.min_size={side}, and for your own images, "
                f"dataset.size={side} or less."
            ) from error

    def forward(self, images: Tensor) -> Tensor:
        return self.encode(self.prepare(images))

    def prepare(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.size:
            images = self._resize(images)
        return (images - self.mean) / self.std  # Broadcasting gives a grey image three channels.

    def encode(self, images: Tensor) -> Tensor:
        features: Tensor = self.network(images)
        return features

    def frozen_part(self, images: Tensor) -> Tensor:
        """What is computed once and cached, if the backbone is frozen."""
        return self.forward(images)

    @cached_property
    def width(self) -> int:
        """Of `frozen_part`'s output."""
        with torch.no_grad():
            return self.frozen_part(self.mean.new_zeros(1, 1, *self.size)).shape[1]

    def _resize(self, images: Tensor) -> Tensor:
        if not self._adapted:
            return F.interpolate(images, self.size, mode=self._mode)
        # With antialiasing these are Pillow's filters, which timm's own pipeline uses.
        return F.interpolate(images, self.size, mode=self._mode, antialias=True).clamp(0, 1)


def _adapt(network: Any, about: Any, size: Size, least: int) -> Size:
    """Adapt `network` to the nearest input size that it supports, and return that size."""
    from timm.layers.patch_embed import PatchEmbed
    from timm.models.eva import Eva
    from timm.models.vision_transformer import VisionTransformer

    _, *smallest = about.min_input_size or (3, 1, 1)
    height, width = _enlarged(size, (max(least, smallest[0]), max(least, smallest[1])))
    embedding = getattr(network, "patch_embed", None)
    patch = embedding.patch_size if isinstance(embedding, PatchEmbed) else None
    # Test the class, not for set_input_size, so that a later timm gives a saved model the same
    # shapes.
    if about.fixed_input_size and not (patch and isinstance(network, VisionTransformer | Eva)):
        return about.input_size[1], about.input_size[2]
    rows, columns = patch or (1, 1)
    size = math.ceil(height / rows) * rows, math.ceil(width / columns) * columns
    if about.fixed_input_size:
        network.set_input_size(img_size=size)  # Resamples the position embeddings.
    return size


def _enlarged(size: Size, least: Size) -> Size:
    zoom = max(1, least[0] / size[0], least[1] / size[1])
    return round(zoom * size[0]), round(zoom * size[1])
