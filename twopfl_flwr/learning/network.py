"""A model on a device, with all its weights in one vector."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from twopfl_flwr.data.images import Images
from twopfl_flwr.learning.devices import pixel_budget
from twopfl_flwr.learning.models import Blueprint
from twopfl_flwr.seeding import generator

_ALIGNMENT = 4


class Network:
    """Parameters, then running statistics, are views of `flat`.

    So loading, sending, averaging and the optimiser's step each touch one tensor.
    """

    def __init__(self, blueprint: Blueprint, device: torch.device) -> None:
        self.blueprint = blueprint
        self.device = device
        self.model = blueprint.build().to(device)
        self.parameters = list(self.model.parameters())
        statistics = [buffer for buffer in self.model.buffers() if buffer.is_floating_point()]
        self._tensors = tensors = [*self.parameters, *statistics]
        self.flat = torch.zeros(span(tensors), device=device)
        for tensor, view in zip(tensors, views(self.flat, tensors), strict=True):
            tensor.data = view.copy_(tensor.detach())

    def load(self, weights: NDArray[np.float32]) -> None:
        self.flat.copy_(torch.from_numpy(weights))

    def weights(self) -> NDArray[np.float32]:
        return self.flat.to("cpu", copy=True).numpy()

    def variances(self) -> NDArray[np.bool_]:
        """Which weights are running variances, and so cannot be negative."""
        named = self.model.named_buffers()
        wanted = {id(buffer) for name, buffer in named if name.endswith("running_var")}
        mask = torch.zeros(len(self.flat), dtype=torch.bool)
        for tensor, view in zip(self._tensors, views(mask, self._tensors), strict=True):
            view.fill_(id(tensor) in wanted)
        return mask.numpy()

    @torch.no_grad()
    def infer(self, images: Images) -> tuple[Tensor, Tensor]:
        """Logits and features, on the device."""
        self.model.eval()
        height, width, _ = images.shape
        step = max(1, pixel_budget(self.device) // (height * width))
        batches = (
            to_tensor(images[start : start + step], self.device)
            for start in range(0, len(images), step)
        )
        features = torch.cat([self.model.features(batch) for batch in batches])
        return self.model.head(features), features


def initial_weights(blueprint: Blueprint, seed: int) -> NDArray[np.float32]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(generator(seed, "model").integers(2**63)))
        return Network(blueprint, torch.device("cpu")).weights()


def to_tensor(images: Images, device: torch.device) -> Tensor:
    """Floats from 0 to 1, channels last in memory."""
    return torch.from_numpy(images.pixels()).to(device).permute(0, 3, 1, 2) / 255


def span(tensors: Sequence[Tensor]) -> int:
    """The floats that `tensors` take up, each padded to start where GPU kernels can load."""
    return sum(math.ceil(tensor.numel() / _ALIGNMENT) * _ALIGNMENT for tensor in tensors)


def views(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Cut `flat` to the shapes of `tensors`. Kernels are channels-last, the fastest layout."""
    cut = []
    for piece, tensor in zip(flat.split([span([one]) for one in tensors]), tensors, strict=True):
        values = piece[: tensor.numel()]
        if tensor.ndim == 4:
            cut.append(values.view(tensor.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2))
        else:
            cut.append(values.view(tensor.shape))
    return cut
