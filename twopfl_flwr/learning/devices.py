"""Chooses devices, and prepares the process to compute on them."""

import ctypes
import logging
import platform
from collections.abc import Sequence
from functools import cache

import torch

from twopfl_flwr.errors import DeviceError
from twopfl_flwr.host import cores

log = logging.getLogger(__name__)
_STREAMS_PER_GPU = 10
_MEMORY_PER_PROCESS = 3 * 2**30
# Unlike other GPUs, these cannot run kernels built for a lower minor compute capability.
_JETSONS = {(5, 3), (6, 2), (7, 2), (8, 7)}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


@cache
def select_devices(setting: str) -> tuple[torch.device, ...]:
    gpus = 0 if setting == "cpu" else torch.cuda.device_count()
    if setting in ("auto", "cpu") and not gpus:
        return (torch.device("cpu"),)
    wanted = [int(setting[5:])] if ":" in setting else list(range(max(gpus, 1)))
    if max(wanted) >= gpus:
        raise DeviceError(
            f"device={setting} needs a GPU that PyTorch cannot see here. Use device=auto or "
            "device=cpu. Under `flwr run`, leave out :N, and set client-resources-num-gpus."
        )
    faults = {gpu: _why_unusable(gpu) for gpu in (torch.device("cuda", index) for index in wanted)}
    usable = tuple(gpu for gpu, fault in faults.items() if not fault)
    reasons = " ".join(dict.fromkeys(filter(None, faults.values())))
    if not usable and setting != "auto":
        raise DeviceError(f"device={setting} cannot be used. {reasons} Or use device=cpu.")
    usable = usable or (torch.device("cpu"),)
    if reasons:
        log.warning("Using only %s. %s", describe(usable), reasons)
    return usable


def _why_unusable(gpu: torch.device) -> str | None:
    """Why the installed PyTorch cannot compute on this GPU, and what to do."""
    if not torch.cuda.is_available():
        return (
            f"PyTorch {torch.__version__} cannot start CUDA on this machine's GPU. Update the "
            "NVIDIA driver, or install a build for an older CUDA from pytorch.org."
        )
    major, minor = capability = torch.cuda.get_device_capability(gpu)
    built = torch.cuda.get_arch_list()
    # Running a kernel takes memory on a GPU that may never be used, so try it only if in doubt.
    if capability not in _JETSONS and any(f"sm_{major}{m}" in built for m in range(minor + 1)):
        return None
    try:
        torch.ones(1, device=gpu).sum().item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        return (
            f"PyTorch {torch.__version__} cannot run on {describe([gpu])}, of compute capability "
            f"{major}.{minor} ({cause}). Install a build for that card from pytorch.org."
        )
    return None


def describe(devices: Sequence[torch.device]) -> str:
    return ", ".join(
        f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"
        for device in devices
    )


def default_workers(devices: Sequence[torch.device], threads: int) -> int:
    """How many clients to train side by side, if a GPU's memory allows it."""
    if devices[0].type == "cuda":
        return _STREAMS_PER_GPU * len(devices)
    return max(1, cores() // threads)


def process_share(devices: Sequence[torch.device], workers: int | None) -> float:
    """The share of a GPU that Ray reserves for each client process."""
    if devices[0].type != "cuda":
        return 0
    memory = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in devices)
    fitting = min(memory // _MEMORY_PER_PROCESS, _STREAMS_PER_GPU)
    per_gpu = max(1, workers // len(devices) if workers else fitting)
    return 10_000 // per_gpu / 10_000  # Ray counts in ten-thousandths.


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware supports it. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported()


def pixel_budget(device: torch.device) -> int:
    """Pixels in a batch: few enough for a CPU's cache, or enough to save a GPU kernel launches."""
    return 28 * 28 * (4096 if device.type == "cuda" else 128)


def inference_batch(device: torch.device, size: Sequence[int]) -> int:
    """Images to infer at once, by the height and width that the network computes at."""
    return max(1, pixel_budget(device) // (size[0] * size[1]))


def prepare_thread(threads: int) -> None:
    """Fix PyTorch's thread count, since floating-point rounding depends on it."""
    torch.get_num_threads()  # PyTorch would otherwise reset the count on this thread's first sum.
    torch.set_num_threads(threads)
    if platform.libc_ver()[0] == "glibc":
        # Left alone, glibc hands each step's activations back to the kernel, and the next step
        # pays a page fault for every 4 KiB of them.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_MMAP_THRESHOLD, 2**25)
