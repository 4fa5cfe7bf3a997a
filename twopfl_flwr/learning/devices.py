"""Chooses devices, and prepares the process to compute on them."""

import ctypes
import platform
from collections.abc import Sequence
from functools import cache

import torch

from twopfl_flwr.errors import DeviceError
from twopfl_flwr.errors import explained_memory_errors as explained_memory_errors
from twopfl_flwr.host import cores

_STREAMS_PER_GPU = 10
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


@cache
def select_devices(setting: str) -> tuple[torch.device, ...]:
    gpus = 0 if setting == "cpu" else torch.cuda.device_count()
    if setting in ("auto", "cpu") and not (gpus and torch.cuda.is_available()):
        return (torch.device("cpu"),)
    wanted = [int(setting[5:])] if ":" in setting else list(range(max(gpus, 1)))
    if max(wanted) >= gpus or not torch.cuda.is_available():
        raise DeviceError(
            f"device={setting} needs a GPU that PyTorch cannot see here. Use device=auto or "
            "device=cpu. Under `flwr run`, leave out :N, and set client-resources-num-gpus."
        )
    return tuple(torch.device("cuda", index) for index in wanted)


def describe(devices: Sequence[torch.device]) -> str:
    return ", ".join(
        f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"
        for device in devices
    )


def default_workers(devices: Sequence[torch.device], threads: int) -> int:
    """How many clients to train side by side."""
    if devices[0].type == "cuda":
        return _STREAMS_PER_GPU * len(devices)
    return max(1, cores() // threads)


def has_bfloat16(device: torch.device) -> bool:
    """In hardware, as emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported()


def pixel_budget(device: torch.device) -> int:
    """Pixels to handle at once: a CPU wants them in its cache, a GPU wants few launches."""
    return 28 * 28 * (4096 if device.type == "cuda" else 128)


def prepare_thread(threads: int) -> None:
    """Fix the thread count, on which the last bits of every sum depend."""
    torch.get_num_threads()  # PyTorch would otherwise reset the count on this thread's first sum.
    torch.set_num_threads(threads)
    if platform.libc_ver()[0] == "glibc":
        # Left alone, glibc hands each step's activations back to the kernel, and the next step
        # pays a page fault for every 4 KiB of them.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_MMAP_THRESHOLD, 2**25)
