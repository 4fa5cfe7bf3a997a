"""Checks of the training step and of inference. Each returns what it measured."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor, nn

from twopfl_flwr.data.images import Images
from twopfl_flwr.gpu_check import networks
from twopfl_flwr.gpu_check.bench import CLASSES, SHAPE, Bench, require, spec
from twopfl_flwr.learning.devices import default_workers, has_bfloat16, prepare_thread
from twopfl_flwr.learning.graphs import relative_error
from twopfl_flwr.learning.models import ModelSpec
from twopfl_flwr.learning.network import Network
from twopfl_flwr.learning.trainer import Trainer

# From float32 on the CPU. Rounding flips near-ties in ReLU and pooling, and cuDNN multiplies even
# float32 in TensorFloat-32. An unrelated gradient would be 141% away.
_FLOAT32, _BFLOAT16 = 0.3, 0.5
_INFERENCE_GIB = 4


def replay(bench: Bench, model: ModelSpec) -> str:
    with bench.pool(model).lend() as trainer:
        _require_graph(bench, trainer)
        error = _gradient_error(bench, trainer, _BFLOAT16)
        speed = bench.speed(trainer)
    measured = f"gradient {error:.1%} from the CPU's, {speed:,.0f} images/s"
    if not bench.on_gpu:
        return measured
    plain = bench.speed(bench.plain(model, bench.devices[0]))
    return f"{measured} ({plain:,.0f} without a graph), {_replay_error(trainer)}"


def dropout(bench: Bench) -> str:
    with bench.pool(_with_layer(networks.Dropping)).lend() as trainer:
        _require_graph(bench, trainer)
        first, second = bench.train(trainer, 1), bench.train(trainer, 1)
    require(relative_error(first[:1], second[:1]) > 0.1, "Two replays dropped the same features.")
    return _replay_error(trainer)


def fallback(bench: Bench) -> str:
    for layer in (networks.Counting, networks.Reading):
        with bench.pool(_with_layer(layer)).lend() as trainer:
            require(not trainer.captured, f"The graph of {layer.__name__} was accepted.")
            change = bench.train(trainer, 2)[0].norm()
            require(0 < change < torch.inf, f"{layer.__name__} does not train without a graph.")
    return "a step that a graph would alter, and one that it cannot hold, run directly"


def bfloat16(bench: Bench) -> str:
    if not has_bfloat16(bench.devices[0]):
        return "not in this hardware, so training is in float32"
    measured = []
    for dtype, tolerance in ((torch.bfloat16, _BFLOAT16), (torch.float32, _FLOAT32)):
        with bench.pool(spec(), bfloat16=dtype == torch.bfloat16).lend() as trainer:
            ones = trainer.network.flat.new_ones(2, 2)
            with trainer.precision():
                require((ones @ ones).dtype == dtype, f"Products are not in {dtype}.")
            error, speed = _gradient_error(bench, trainer, tolerance), bench.speed(trainer)
        measured.append(f"{dtype}: gradient {error:.1%} from the CPU's, {speed:,.0f} images/s")
    return "; ".join(measured)


def custom_model(bench: Bench) -> str:
    model = spec("model=custom", f"model.target={networks.__name__}.Stateful")
    with bench.pool(model, orthogonal_rate=0).lend() as trainer:
        require(not trainer.captured, "A custom model was captured.")
        found, speed = bench.train(trainer, 4), bench.speed(trainer)
    error = relative_error(found, bench.train(bench.reference(model), 4))
    require(error <= _FLOAT32, f"Its update is {error:.1%} from the CPU's.")
    return f"update {error:.1%} from the CPU's, {speed:,.0f} images/s"


def enlarged_inference(bench: Bench) -> str:
    device, model = bench.devices[0], bench.backbone()
    count = 4096 if bench.on_gpu else 32
    images = Images.of(np.random.default_rng(0).integers(256, size=(count, *SHAPE), dtype=np.uint8))
    network = Network(model, device)
    network.infer(images[:1])
    if bench.on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    started = time.perf_counter()
    features = network.infer(images)[1].cpu()
    measured = f"{count / (time.perf_counter() - started):,.0f} images/s"
    expected = Network(model, torch.device("cpu")).infer(images[-8:])[1]
    error = relative_error([features[-8:]], [expected])
    require(error <= 0.05, f"Its features are {error:.1%} from the CPU's.")
    if not bench.on_gpu:
        return measured
    gib = torch.cuda.max_memory_allocated(device) / 2**30
    require(gib <= _INFERENCE_GIB, f"It took {gib:.1f} GiB.")
    return f"{measured} in {gib:.1f} GiB"


def workers(bench: Bench) -> str:
    """All take the same steps at once, round after round."""
    count = default_workers(bench.devices, 1) if bench.on_gpu else 2
    pool = bench.pool(spec(), count, orthogonal_rate=0)
    together = threading.Barrier(pool.size, timeout=60)
    images = Images.of(np.zeros((bench.batch_size, *SHAPE), np.uint8))

    def work(steps: int) -> Tensor:
        with pool.lend() as trainer:
            together.wait()
            trainer.network.infer(images)
            return bench.train(trainer, steps)[0]

    def allocated() -> int:
        return sum(map(torch.cuda.memory_allocated, bench.devices)) if bench.on_gpu else 0

    with ThreadPoolExecutor(pool.size, initializer=prepare_thread, initargs=(1,)) as threads:
        changes = list(threads.map(work, [1] * pool.size))
        settled = allocated()
        for _ in range(5):
            changes += threads.map(work, [1] * pool.size)
        started = time.perf_counter()
        list(threads.map(work, [bench.timed_steps] * pool.size))
        speed = pool.size * bench.timed_steps * bench.batch_size / (time.perf_counter() - started)
        grown = (allocated() - settled) / 2**20
    error = relative_error(changes, changes[:1] * len(changes))
    require(error <= _FLOAT32, f"Their updates differ by {error:.1%}.")
    require(grown < 8, f"Memory grew by {grown:.0f} MiB after the first round.")
    return f"{pool.size} side by side, updates within {error:.1%}, {speed:,.0f} images/s"


def _with_layer(layer: type[nn.Module]) -> ModelSpec:
    return networks.WithLayer(spec().model, SHAPE, CLASSES, layer=layer)


def _require_graph(bench: Bench, trainer: Trainer) -> None:
    require(
        trainer.captured == bench.on_gpu, f"It trains without a graph: {_replay_error(trainer)}."
    )


def _replay_error(trainer: Trainer) -> str:
    error = trainer.replay_error
    return "no replay" if error is None else f"replay {error:.2%} from a plain step"


def _gradient_error(bench: Bench, trainer: Trainer, tolerance: float) -> float:
    reference = bench.reference(trainer.network.spec)
    error = relative_error(trainer.trial(0)[:1], reference.trial(0)[:1])
    require(error <= tolerance, f"Its gradient is {error:.1%} from the CPU's.")
    return error
