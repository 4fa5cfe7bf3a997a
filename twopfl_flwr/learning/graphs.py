"""Captures training and inference as CUDA graphs, and compares replays with eager execution."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Replay should differ only in summation order. A different dropout mask exceeds this by far.
TOLERANCE = 0.05


def record(graph: torch.cuda.CUDAGraph, step: Callable[[], None]) -> bool:
    """Returns whether capture worked. Warm `step` up first, and keep other threads off the GPU."""
    try:
        _run_without_syncing(step)
        stream = torch.cuda.current_stream()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True


class RowByRow:
    """A graph of a function whose outputs have a row for each row of its input, and of no other."""

    def __init__(self, function: Callable[[Tensor], Sequence[Tensor]], example: Tensor) -> None:
        def step() -> None:
            self._outputs = function(example)

        self._input, self._graph = example, torch.cuda.CUDAGraph()
        self.recorded = record(self._graph, step)

    def __call__(self, rows: Tensor) -> list[Tensor]:
        """For any number of rows."""
        size = len(self._input)
        # In whole batches. The last one's spare rows are those of the batch before.
        parts = rows.split(size)
        outputs = [one.new_empty(len(parts), *one.shape) for one in self._outputs]
        for part, *kept in zip(parts, *outputs, strict=True):
            self._input[: len(part)] = part
            self._graph.replay()
            torch._foreach_copy_(kept, list(self._outputs))
        return [one.flatten(0, 1)[: len(rows)] for one in outputs]


def _run_without_syncing(step: Callable[[], None]) -> None:
    """Raise if `step` synchronises, as a failed capture can corrupt the GPU's random generator."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def relative_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative error among the pairs. NaN if any is, so that every check fails."""
    errors = [(a - b).norm() / (b.norm() + 1e-12) for a, b in zip(found, expected, strict=True)]
    return float(torch.stack(errors).max())
