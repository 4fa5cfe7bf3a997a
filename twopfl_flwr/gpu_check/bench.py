"""The sizes, trainers and batches that the checks share."""

import time
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from twopfl_flwr.config.compose import compose
from twopfl_flwr.config.schema import Model, Optimiser
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.learning.models import ModelSpec
from twopfl_flwr.learning.network import Network, span
from twopfl_flwr.learning.pool import TrainerPool
from twopfl_flwr.learning.trainer import Trainer

SHAPE, CLASSES = (28, 28, 1), 10


def require(condition: object, failure: str) -> None:
    if not condition:
        raise TwopflError(failure)


def spec(*words: str) -> ModelSpec:
    model: Model = compose(words).model
    return ModelSpec(model, SHAPE, CLASSES, features=512 if model.frozen else None)


@dataclass(frozen=True)
class Bench:
    """On a CPU everything is small, as it only shows that the checks themselves work."""

    devices: tuple[torch.device, ...]

    @property
    def on_gpu(self) -> bool:
        return self.devices[0].type == "cuda"

    @property
    def batch_size(self) -> int:
        return 64 if self.on_gpu else 8

    @property
    def timed_steps(self) -> int:
        return 100 if self.on_gpu else 2

    @cached_property
    def optimiser(self) -> Optimiser:
        return compose([]).recipe.optimiser.but(bfloat16=self.on_gpu)

    def models(self) -> dict[str, ModelSpec]:
        if not self.on_gpu:
            return {"compact": spec(), "backbone": self.backbone()}
        names = ("small", "wide", "compact", "resnet18", "timm-frozen")
        transformer = spec("model=timm", "model.backbone=vit_small_patch14_dinov2.lvd142m")
        return {name: spec(f"model={name}") for name in names} | {
            "backbone": spec("model=timm"),
            "transformer": transformer,
        }

    def backbone(self) -> ModelSpec:
        """One that enlarges its images."""
        if self.on_gpu:
            return spec("model=timm", "model.min_size=224")
        return spec("model=timm", "model.backbone=test_resnet.r160_in1k")

    def pool(self, spec: ModelSpec, workers: int = 1, **optimiser: object) -> TrainerPool:
        settings = self.optimiser.but(**optimiser)
        return TrainerPool(spec, settings, self.batch_size, self.devices, workers)

    def plain(self, spec: ModelSpec, device: torch.device, **optimiser: object) -> Trainer:
        """A trainer without a graph."""
        return Trainer(Network(spec, device), self.optimiser.but(**optimiser), self.batch_size)

    def reference(self, spec: ModelSpec) -> Trainer:
        return self.plain(spec, torch.device("cpu"), bfloat16=False, orthogonal_rate=0)

    def train(self, trainer: Trainer, steps: int) -> tuple[Tensor, ...]:
        """How parameters, and the other weights, move in `steps` on noise. It is then undone."""
        network, rng = trainer.network, torch.Generator().manual_seed(0)
        images = torch.rand(self.batch_size, *network.spec.input_shape, generator=rng)
        targets = torch.eye(CLASSES)[torch.arange(self.batch_size) % CLASSES]
        batch = {
            "images": images.permute(0, 3, 1, 2),
            "targets": targets,
            "offsets": 0 * targets[0],
        }
        batch = {name: tensor.to(network.device) for name, tensor in batch.items()}
        start = network.weights()
        trainer.fit([batch] * steps, [0.01] * steps)
        change = network.weights() - start  # This waits for the GPU.
        network.load(start)
        return torch.from_numpy(change).tensor_split([span(network.parameters)])

    def speed(self, trainer: Trainer) -> float:
        """In images a second."""
        self.train(trainer, 1)
        started = time.perf_counter()
        self.train(trainer, self.timed_steps)
        return self.timed_steps * self.batch_size / (time.perf_counter() - started)
