"""What a model is to the rest of the package, and how one is built from its settings."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from twopfl_flwr.config.schema import Model
from twopfl_flwr.learning import backbones, cnns, custom
from twopfl_flwr.learning.pretrained import Standardise, Transformer, TunedBlocks
from twopfl_flwr.learning.randomness import seeded


class Classifier(nn.Module):
    """Takes images scaled to 0–1."""

    channels_last = True  # The fastest layout, for its kernels too.

    class_bias: Tensor  # Set by the server. Training does not see it.

    def __init__(self, body: nn.Module, head: nn.Module, classes: int) -> None:
        super().__init__()
        self.body = body
        self.head = head
        self.register_buffer("class_bias", torch.zeros(classes))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.body(images))
        return logits if self.training else logits + self.class_bias

    def logits_and_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.body(images)
        return self.head(features) + self.class_bias, features

    @property
    def standardise(self) -> Standardise | None:
        return next((part for part in self.body.children() if isinstance(part, Standardise)), None)


class _UsersClassifier(Classifier):
    """Its features are whatever enters its last linear layer."""

    channels_last = False  # `view`, which many models call, fails on that layout.

    def forward(self, images: Tensor) -> Tensor:
        output = self.body(images.clone(memory_format=torch.contiguous_format))
        logits: Tensor = custom.logits_in(output)
        return logits if self.training else logits + self.class_bias

    def logits_and_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        inputs: list[Tensor] = []
        taps = [
            layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
            for layer in self.modules()
            if isinstance(layer, nn.Linear)
        ]
        logits = self(images)
        for tap in taps:
            tap.remove()
        usable = [given for given in inputs if given.ndim == 2 and len(given) == len(images)]
        return logits, usable[-1] if usable else logits


@dataclass(frozen=True)
class ModelSpec:
    """All that it takes to build a model again."""

    model: Model
    shape: tuple[int, int, int]  # Height, width and channels.
    classes: int
    # If set, only the part that trains is built. It takes this many values from the frozen part.
    features: int | None = None

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return (1, 1, self.features) if self.features else self.shape

    def build(self, pretrained: bool = False, seed: int = 0) -> Classifier:
        """A backbone's weights are fetched only if `pretrained`; else they are to be loaded.

        It is seeded so that random constants, such as a permutation, are the same everywhere.
        """
        with seeded(seed):
            return self._build(pretrained)

    def _build(self, pretrained: bool) -> Classifier:
        body: nn.Module
        if self.model.target:
            body = custom.build(self.model, self.shape, self.classes)
            return _UsersClassifier(body, nn.Identity(), self.classes)
        if self.model.name == "pretrained":
            return self._on_transformer(pretrained)
        if self.features:
            body, features = nn.Flatten(), self.features
        elif self.model.backbone:
            body = backbones.Backbone(self.model, self.shape, pretrained)
            features = body.features
        else:
            body, features = cnns.BODIES[self.model.name](self.shape)
        head: nn.Module = nn.Linear(features, self.classes)
        if self.model.frozen:
            # Features learnt on other images come with any scale. BatchNorm would also take out
            # a client's mean, which is the very class that a skewed client holds.
            head = nn.Sequential(nn.LayerNorm(features, elementwise_affine=False), head)
        return Classifier(body, head, self.classes)

    def _on_transformer(self, pretrained: bool) -> Classifier:
        first: nn.Module
        if self.features and not self.model.tuned_blocks:
            first, features = nn.Flatten(), self.features
        else:
            whole = Transformer(self.model, self.shape, pretrained)
            first = TunedBlocks(whole, self.model.tuned_blocks) if self.features else whole
            features = whole.features
        head = nn.Linear(features, self.classes)
        # Random weights would stay in the many directions that a few labels do not reach.
        for parameter in head.parameters():
            nn.init.zeros_(parameter)
        return Classifier(nn.Sequential(first, Standardise(features)), head, self.classes)


def frozen_backbone(
    model: Model, shape: tuple[int, int, int], pretrained: bool
) -> backbones.Backbone:
    kind = Transformer if model.name == "pretrained" else backbones.Backbone
    return kind(model, shape, pretrained)
