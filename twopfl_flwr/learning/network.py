"""A model on a device, with all its weights in one vector."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from twopfl_flwr.data.images import Images
from twopfl_flwr.learning.backbones import Backbone
from twopfl_flwr.learning.cancellation import stop_if_cancelled
from twopfl_flwr.learning.devices import inference_batch
from twopfl_flwr.learning.graphs import RowByRow
from twopfl_flwr.learning.models import Classifier, ModelSpec
from twopfl_flwr.learning.randomness import draws, seeded
from twopfl_flwr.learning.state import Bindings, Snapshot
from twopfl_flwr.seeding import generator
from twopfl_flwr.storage import checksum

_ALIGNMENT = 4
_GRAPH_BATCH = 512
_GPU_BATCHES = (64, 512, 4096)
Weights = NDArray[np.float32]


@dataclass(frozen=True)
class ParameterMasks:
    """The parts of the weight vector that the server has to know."""

    variances: NDArray[np.bool_]
    class_bias: NDArray[np.bool_]
    frozen: NDArray[np.bool_]

    def split(self, weights: Weights) -> tuple[Weights, Weights]:
        """Those that train, and the frozen ones."""
        if not self.frozen.any():
            return weights, weights[:0]
        return weights[~self.frozen], weights[self.frozen]

    def join(self, trained: Weights, frozen: Weights) -> Weights:
        if not len(frozen):
            return trained
        weights = np.empty(len(self.frozen), np.float32)
        weights[~self.frozen], weights[self.frozen] = trained, frozen
        return weights


class Network:
    """Parameters, then running statistics, are views of `flat`.

    So loading, sending, averaging and the optimiser's step each touch one tensor. Copies of a
    custom model's counters come last. Whatever else it holds starts afresh with each `load`.
    """

    def __init__(
        self, spec: ModelSpec, device: torch.device, pretrained: bool = False, seed: int = 0
    ) -> None:
        self.spec = spec
        self.device = device
        self.model = spec.build(pretrained, seed).to(device)
        self.custom = bool(spec.model.target)
        self.parameters = [tensor for tensor in self.model.parameters() if tensor.requires_grad]
        saved = {id(tensor): tensor for tensor in self.model.state_dict(keep_vars=True).values()}
        others = [t for t in saved.values() if t.is_floating_point() and not t.requires_grad]
        counters, self._frozen = self._counters_and_frozen() if self.custom else ([], [])
        if standardise := self.model.standardise:
            self._frozen = [standardise.mean, standardise.scale]
        self._tensors: list[Tensor] = [*self.parameters, *others, *counters]
        self.flat = torch.zeros(span(self._tensors), device=device)
        self._counters: list[tuple[Tensor, Tensor]] = []
        for tensor, view in zip(self._tensors, self.views(self.flat), strict=True):
            view.copy_(tensor.detach())
            if tensor.is_floating_point():
                tensor.data = view
            else:
                self._counters.append((tensor, view))
        self._bindings = Bindings(self.model) if self.custom else None
        self._as_built = Snapshot(self.model, self._tensors) if self.custom else None
        self._infers_at_random = self.custom and self.draws(training=False)
        self._graphs: dict[bool, RowByRow] = {}  # Of inference, by whether autocast is on.
        self.frozen_as_built = np.empty(0, np.float32)
        if self._frozen and (self.custom or spec.features):  # Others are only used to predict.
            self.frozen_as_built = self.masks.split(self.weights())[1]

    def _counters_and_frozen(self) -> tuple[list[Tensor], list[Tensor]]:
        """Integer and boolean buffers that training changes, and parameters that it does not.

        Averaging would spoil an integer constant. BatchNorm's counter is left to restart, so that
        momentum=None averages over one round's batches.
        """
        state = self.model.state_dict(keep_vars=True)
        counters = [
            name
            for name, tensor in state.items()
            if not (tensor.is_floating_point() or name.endswith("num_batches_tracked"))
        ]
        frozen = [name for name, t in self.model.named_parameters() if not t.requires_grad]
        before = {name: state[name].clone() for name in (*counters, *frozen) if name in state}
        if not before:
            return [], []
        with self._trial(training=True):
            after = self.model.state_dict()
            same = {n for n, old in before.items() if torch.equal(old, after.get(n, old))}
        return (
            [state[name] for name in counters if name not in same],
            [state[name] for name in frozen if name in same and name not in counters],
        )

    def draws(self, training: bool) -> bool:
        """Whether it has dropout or the like that draws from a generator of the CPU's."""
        with self._trial(training) as drew:
            return drew

    @contextmanager
    def _trial(self, training: bool) -> Iterator[bool]:
        """A forward pass on noise, which is undone at the end. Yields whether it drew."""
        shape, rng = (2, *self.spec.input_shape), torch.Generator().manual_seed(0)
        images = torch.rand(shape, generator=rng).to(self.device).permute(0, 3, 1, 2)
        before = Snapshot(self.model)
        with torch.no_grad():
            yield draws(lambda: self.model.train(training)(images))
        before.restore()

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

    def load(self, weights: Weights) -> None:
        if self._as_built:
            self._as_built.restore()
        # A checkpoint in format 1 holds no counters.
        counted = span([counter for counter, _ in self._counters])
        end = len(weights) if len(weights) == len(self.flat) - counted else len(self.flat)
        self.flat[end:].zero_()
        self.flat[:end].copy_(torch.from_numpy(weights))
        for counter, mean in self._counters:
            counter.copy_(mean.round())

    def weights(self) -> Weights:
        for counter, view in self._counters:
            view.copy_(counter)
        return self.flat.to("cpu", copy=True).numpy()

    def whole_model(self) -> Classifier:
        """One that takes images, even if `model` takes a frozen backbone's features."""
        if not self.spec.features:
            return self.model
        whole = replace(self.spec, features=None).build()
        whole.load_state_dict(self.whole_state())
        return whole.to(self.device)

    def whole_state(self) -> dict[str, Tensor]:
        """That of `whole_model`."""
        frozen = _pretrained_state(replace(self.spec, features=None)) if self.spec.features else {}
        return frozen | self.model.state_dict()

    def rebind(self) -> None:
        """Bring back into `flat` whatever a training pass has reassigned."""
        if self._bindings:
            self._bindings.rebind()

    def constants(self) -> list[Tensor]:
        """The frozen parameters, and the buffers that are not among the weights."""
        weights = set(map(id, self._tensors))
        buffers = [
            buffer.to_dense() for buffer in self.model.buffers() if id(buffer) not in weights
        ]
        return self._frozen + buffers

    @cached_property
    def masks(self) -> ParameterMasks:
        named = self.model.named_buffers()
        variances = [buffer for name, buffer in named if name.endswith("running_var")]
        return ParameterMasks(*map(self._mask, (variances, [self.model.class_bias], self._frozen)))

    def _mask(self, tensors: Sequence[Tensor]) -> NDArray[np.bool_]:
        wanted = set(map(id, tensors))
        mask = torch.zeros(len(self.flat), dtype=torch.bool)
        for tensor, view in zip(self._tensors, self.views(mask), strict=True):
            view.fill_(id(tensor) in wanted)
        return mask.numpy()

    @property
    def inference_batch(self) -> int:
        sizes = (part.size for part in self.model.modules() if isinstance(part, Backbone))
        # Tokens take about as much memory as their image does.
        plain = self.spec.shape if self.spec.model.tuned_blocks else self.spec.input_shape
        return inference_batch(self.device, next(sizes, plain))

    @torch.no_grad()
    def capture_inference(self) -> None:
        """In the current precision. cuDNN would plan afresh for each thread and size of batch."""
        count = min(_GRAPH_BATCH, self.inference_batch)
        images = self.flat.new_zeros(count, *self.spec.input_shape).permute(0, 3, 1, 2)
        self._graphs[self._autocasts] = RowByRow(self.model.eval().logits_and_features, images)

    @property
    def _autocasts(self) -> bool:
        return torch.is_autocast_enabled(self.device.type)

    @torch.no_grad()
    def infer(self, images: Images | Tensor) -> tuple[Tensor, Tensor]:
        """Logits and features, on the device."""
        self.model.eval()
        step = self.inference_batch
        before = Snapshot(self.model) if self.custom else None
        graph = self._graphs.get(self._autocasts)
        outputs: list[Tensor] = []
        for start in range(0, len(images), step):
            stop_if_cancelled()
            batch = images[start : start + step]
            batch = batch if isinstance(batch, Tensor) else to_tensor(batch, self.device)
            with seeded(start) if self._infers_at_random else nullcontext():
                parts = (
                    graph(batch)
                    if graph and graph.recorded
                    else self.model.logits_and_features(self._padded(batch, step))
                )
            # Parts kept for later would lie among freed activations, and fragment the heap.
            outputs = outputs or [self.flat.new_empty(len(images), p.shape[1]) for p in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[start : start + step] = part[: len(batch)]
            if before:
                before.restore()  # A custom model may update its state even here.
        logits, features = outputs
        return logits, features

    def _padded(self, batch: Tensor, most: int) -> Tensor:
        """To one of a few sizes on a GPU, as cuDNN takes longer to plan for a size than to run."""
        size = min(next((size for size in _GPU_BATCHES if size >= len(batch)), len(batch)), most)
        if not batch.is_cuda or self.custom or self.spec.features or size == len(batch):
            return batch
        return F.pad(batch.permute(0, 2, 3, 1), (0,) * 7 + (size - len(batch),)).permute(0, 3, 1, 2)


@lru_cache(maxsize=1)
def _pretrained_state(spec: ModelSpec) -> dict[str, Tensor]:
    return spec.build(pretrained=True).state_dict()


def initial_weights(spec: ModelSpec, seed: int) -> Weights:
    cpu, own_seed = torch.device("cpu"), int(generator(seed, "model").integers(2**63))
    network = Network(spec, cpu, pretrained=True, seed=own_seed)
    if network.custom:
        # Weights may have been derived from random constants, which must be everyone's.
        common = Network(spec, cpu)
        if not all(map(torch.equal, network.constants(), common.constants())):
            return common.weights()
    return network.weights()


def halved(weights: Weights) -> NDArray[Any]:
    """In float16, unless they are too large for it."""
    half = torch.from_numpy(weights).half()
    return half.numpy() if half.isfinite().all() else weights


def fingerprint(weights: Weights) -> int | None:
    return int(checksum([weights]), 16) >> 1 if len(weights) else None


def to_tensor(images: Images, device: torch.device) -> Tensor:
    """Channels last in memory. Pixels come out from 0 to 1, and features as they are."""
    values = torch.from_numpy(images.pixels()).to(device, non_blocking=True).permute(0, 3, 1, 2)
    return values.float() if values.is_floating_point() else values / 255


def span(tensors: Sequence[Tensor]) -> int:
    """The floats that `tensors` take up, each padded to start where GPU kernels can load."""
    return sum(math.ceil(tensor.numel() / _ALIGNMENT) * _ALIGNMENT for tensor in tensors)
