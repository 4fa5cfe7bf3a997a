"""Captures a training step as a CUDA graph, and compares its replay with eager execution."""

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
