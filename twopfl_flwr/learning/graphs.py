"""Captures a training step as a CUDA graph, and measures how far its replay is from the step."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# From equal inputs, only the order of a GPU's sums differs. Another dropout mask gives far more.
TOLERANCE = 0.05


def record(graph: torch.cuda.CUDAGraph, step: Callable[[], None]) -> bool:
    """Whether it could be captured. `step` must be warm, and no other thread may use the GPU."""
    try:
        _run_without_waiting(step)
        stream = torch.cuda.current_stream()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True


def _run_without_waiting(step: Callable[[], None]) -> None:
    """Fails where a capture would. A failed capture can leave the GPU's generator unusable."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def relative_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest among the pairs. NaN if any is, so that it fails every comparison."""
    errors = [(a - b).norm() / (b.norm() + 1e-12) for a, b in zip(found, expected, strict=True)]
    return float(torch.stack(errors).max())
