"""The one training step. A CPU runs it; CUDA captures it once and replays it."""

import logging
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from twopfl_flwr.config.schema import Optimiser
from twopfl_flwr.learning import graphs, turns
from twopfl_flwr.learning.cancellation import stop_if_cancelled
from twopfl_flwr.learning.devices import has_bfloat16
from twopfl_flwr.learning.models import ModelSpec
from twopfl_flwr.learning.network import Network
from twopfl_flwr.learning.optimiser import Momentum
from twopfl_flwr.learning.randomness import seeded

log = logging.getLogger(__name__)
_TRIALS = (1, 2)  # Their seeds. They also warm the step up for its capture.
Batch = dict[str, Tensor]
Forward = Callable[[Tensor], Tensor]  # From images to the logits of the model in training.
Loss = Callable[[Forward, Batch], Tensor]


def cross_entropy(model: Forward, batch: Batch) -> Tensor:
    """`targets` are probabilities. `offsets` are added to the logits, for logit adjustment."""
    return F.cross_entropy(model(batch["images"]) + batch["offsets"], batch["targets"])


class Trainer:
    """The usual step reads fixed tensors and never waits for a value, as a CUDA graph requires."""

    def __init__(self, network: Network, optimiser: Optimiser, batch_size: int) -> None:
        self.network = network
        self._optimiser = Momentum(network, optimiser)
        device, spec = network.device, network.spec
        images = torch.zeros(batch_size, *spec.input_shape, device=device)
        self._batch = {
            "images": images.permute(0, 3, 1, 2),
            "targets": torch.zeros(batch_size, spec.classes, device=device),
            "offsets": torch.zeros(spec.classes, device=device),
        }
        self._rate = torch.zeros((), device=device)
        self._bfloat16 = optimiser.bfloat16 and _suits_bfloat16(spec, device)
        self._run: Callable[[], None] = self._step
        self.replay_error: float | None = None
        self._seed, self._draws = 0, network.draws(training=True)

    def fit(
        self,
        batches: Iterable[Batch],
        rates: Iterable[float],
        loss: Loss = cross_entropy,
        seed: int = 0,
    ) -> None:
        """Take a step per batch, from zero momentum."""
        self._optimiser.reset()
        self._seed, model = seed, self.network.model.train()
        fixed = [self._rate, *self._batch.values()]
        for batch, rate in zip(batches, self._rate.new_tensor(list(rates)), strict=True):
            stop_if_cancelled()
            if not model.training:  # Making the batch may have used it for inference.
                model.train()
            if loss is cross_entropy and (whole := self._whole(batch)):
                # One call, as threads that feed a GPU spend their time passing the GIL around.
                torch._foreach_copy_(fixed, [rate, *(whole[name] for name in self._batch)])
                self._run()
            else:
                self._rate.copy_(rate)
                self._step(loss, batch)
        if self._rate.is_cuda:
            with turns.aside():
                torch.cuda.current_stream(self._rate.device).synchronize()

    def _whole(self, batch: Batch) -> Batch | None:
        """At the size of the fixed tensors. Repeating a batch leaves its gradient as it is."""
        times, rest = divmod(self._batch["images"].shape[0], batch["images"].shape[0])
        if rest or (times > 1 and not self.captured):
            return None
        repeated = ("images", "targets") if times > 1 else ()
        return batch | {name: torch.cat([batch[name]] * times) for name in repeated}

    @cached_property
    def teacher(self) -> Network:
        """A second network, for methods whose targets come from another model than they train."""
        return Network(self.network.spec, self.network.device)

    def precision(self) -> torch.autocast:
        """Within it, products are as coarse as in training. Weights stay in float32."""
        kind = self.network.device.type if self._bfloat16 else "cpu"
        return torch.autocast(kind, torch.bfloat16, self._bfloat16, cache_enabled=False)

    def _step(self, loss: Loss = cross_entropy, batch: Batch | None = None) -> None:
        loss(self._forward, batch or self._batch).backward()
        self.network.rebind()
        with self.precision():
            self._optimiser.step(self._rate)

    def _forward(self, images: Tensor) -> Tensor:
        self._seed += 1
        with self.precision(), seeded(self._seed) if self._draws else nullcontext():
            logits: Tensor = self.network.model(images)
        return logits.float()

    @property
    def captured(self) -> bool:
        return self._run != self._step

    def capture(self) -> bool:
        """Try to replace the step with a CUDA graph of it, while no other thread uses the GPU.

        A graph freezes whatever Python decides or the CPU draws. No trial can rule that out for a
        user's code, which may change course at any step.
        """
        if self.network.custom or self._draws:
            return False
        plain = [part for seed in _TRIALS for part in self.trial(seed)]
        # Kept even if it goes unused, because the allocator may still refer to it.
        self._graph = torch.cuda.CUDAGraph()
        start = self.network.flat.clone()
        recorded = graphs.record(self._graph, self._step)
        self.network.flat.copy_(start)
        if not recorded:
            log.warning("This model cannot be captured in a CUDA graph, so it trains more slowly")
            return False
        self._run = self._graph.replay
        replayed = [part for seed in _TRIALS for part in self.trial(seed)]
        self.replay_error = graphs.relative_error(replayed, plain)
        if not self.replay_error <= graphs.TOLERANCE:
            log.warning("This model's CUDA graph differs from its step, so it trains more slowly")
            self._run = self._step
        elif not self.network.spec.model.backbone:  # Its kernels take longer than their launches.
            self.network.capture_inference()
            if self._bfloat16:
                with self.precision():
                    self.network.capture_inference()
        return self.captured

    def trial(self, seed: int) -> list[Tensor]:
        """A step on noise, then undone: its gradient, and how parameters and statistics moved."""
        flat, rng = self.network.flat, torch.Generator().manual_seed(seed)
        images = torch.rand(self._batch["images"].shape, generator=rng)
        targets = torch.randn(self._batch["targets"].shape, generator=rng).mul(3).softmax(1)
        start = flat.clone()
        # A replay draws from the GPU's generator as it then stands, so dropout can be matched.
        with torch.random.fork_rng([flat.device] if flat.is_cuda else []):
            torch.cuda.manual_seed(seed)
            batch = {"images": images, "targets": targets, "offsets": targets[0]}
            self.fit([batch], [0.1 / (1 + seed)], seed=seed)
        gradient, change = self._optimiser.velocity.to("cpu", copy=True), (flat - start).cpu()
        flat.copy_(start)
        return [gradient, *change.tensor_split([len(gradient)])]


def _suits_bfloat16(spec: ModelSpec, device: torch.device) -> bool:
    """A user's own module may fail in it, and on a CPU many backbones run slower in it."""
    model = spec.model
    # oneDNN's bfloat16 gradients are garbage where a convolution strides over a single pixel.
    strides_over_one = model.name == "resnet18" and min(spec.shape[:2]) <= 16
    suits_cpu = bool(model.tuned_blocks) or not (model.backbone or strides_over_one)
    return has_bfloat16(device) and not model.target and (device.type != "cpu" or suits_cpu)
