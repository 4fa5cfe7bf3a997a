"""A model on a device, with all its weights in one vector."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from twopfl_flwr.data.images import Images
from twopfl_flwr.learning.devices import pixel_budget
from twopfl_flwr.learning.models import Blueprint
from twopfl_flwr.seeding import generator

_ALIGNMENT = 4


@dataclass(frozen=True)
class Anatomy:
    """The parts of the weight vector that the server has to know."""

    variances: NDArray[np.bool_]
    class_bias: NDArray[np.bool_]


class Network:
    """Parameters, then running statistics, are views of `flat`.

    So loading, sending, averaging and the optimiser's step each touch one tensor.
    """

    def __init__(
        self, blueprint: Blueprint, device: torch.device, pretrained: bool = False
    ) -> None:
        self.blueprint = blueprint
        self.device = device
        self.model = blueprint.build(pretrained).to(device)
        self.parameters = [tensor for tensor in self.model.parameters() if tensor.requires_grad]
        saved = {id(tensor): tensor for tensor in self.model.state_dict(keep_vars=True).values()}
        others = [t for t in saved.values() if t.is_floating_point() and not t.requires_grad]
        self._tensors: list[Tensor] = [*self.parameters, *others]
        self.flat = torch.zeros(span(self._tensors), device=device)
        for tensor, view in zip(self._tensors, self.views(self.flat), strict=True):
            tensor.data = view.copy_(tensor.detach())

    def views(self, flat: Tensor) -> Iterator[Tensor]:
        """Cut `flat` to the shapes of the weights, as far as it reaches."""
        start = 0
        for tensor in self._tensors:
            if start + tensor.numel() > len(flat):
                return
            values = flat[start : start + tensor.numel()]
            start += span([tensor])
            if tensor.ndim == 4 and self.model.channels_last:
                yield values.view(tensor.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)
            else:
                yield values.view(tensor.shape)

    def load(self, weights: NDArray[np.float32]) -> None:
        self.flat.copy_(torch.from_numpy(weights))

    def weights(self) -> NDArray[np.float32]:
        return self.flat.to("cpu", copy=True).numpy()

    def anatomy(self) -> Anatomy:
        named = self.model.named_buffers()
        variances = [buffer for name, buffer in named if name.endswith("running_var")]
        return Anatomy(self._mask(variances), self._mask([self.model.class_bias]))

    def _mask(self, tensors: Sequence[Tensor]) -> NDArray[np.bool_]:
        wanted = set(map(id, tensors))
        mask = torch.zeros(len(self.flat), dtype=torch.bool)
        for tensor, view in zip(self._tensors, self.views(mask), strict=True):
            view.fill_(id(tensor) in wanted)
        return mask.numpy()

    @torch.no_grad()
    def infer(self, images: Images) -> tuple[Tensor, Tensor]:
        """Logits and features, on the device."""
        self.model.eval()
        height, width, _ = images.shape
        step = max(1, pixel_budget(self.device) // (height * width))
        outputs: list[Tensor] = []
        for start in range(0, len(images), step):
            batch = to_tensor(images[start : start + step], self.device)
            parts = self.model.logits_and_features(batch)
            # Parts kept for later would lie among freed activations, and fragment the heap.
            outputs = outputs or [self.flat.new_empty(len(images), p.shape[1]) for p in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[start : start + step] = part
        logits, features = outputs
        return logits, features


def initial_weights(blueprint: Blueprint, seed: int) -> NDArray[np.float32]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(generator(seed, "model").integers(2**63)))
        return Network(blueprint, torch.device("cpu"), pretrained=True).weights()


def to_tensor(images: Images, device: torch.device) -> Tensor:
    """Channels last in memory. Pixels come out from 0 to 1, and features as they are."""
    values = torch.from_numpy(images.pixels()).to(device).permute(0, 3, 1, 2)
    return values if values.is_floating_point() else values / 255


def span(tensors: Sequence[Tensor]) -> int:
    """The floats that `tensors` take up, each padded to start where GPU kernels can load."""
    return sum(math.ceil(tensor.numel() / _ALIGNMENT) * _ALIGNMENT for tensor in tensors)
