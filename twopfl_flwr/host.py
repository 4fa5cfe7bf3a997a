"""Facts about this machine."""

import ctypes
import os
import platform
import re
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

from twopfl_flwr.errors import TwopflError

_PR_SET_PDEATHSIG = 1  # From linux/prctl.h.


def cores() -> int:
    return len(os.sched_getaffinity(0)) if platform.system() == "Linux" else os.cpu_count() or 1


def check_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ValueError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    return name


def user_path(text: str | os.PathLike[str]) -> Path:
    # Unlike Path.expanduser, this leaves a name such as ~draft alone instead of failing.
    return Path(os.path.expanduser(text))  # noqa: PTH111


def require_posix(what: str, otherwise: str = "") -> None:
    """Flower's programs are run with process groups, signals and fork."""
    if platform.system() == "Windows":
        raise TwopflError(f"{what} cannot run on Windows. Run it under WSL 2{otherwise}.")


def stop_with_parent(sign: signal.Signals = signal.SIGTERM) -> None:
    """On Linux, have this process told to stop even if its parent is killed outright."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, sign)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def environment() -> dict[str, str]:
    from importlib import metadata

    packages = ("twopfl-flwr", "torch", "torchvision", "flwr", "numpy", "timm", "pillow")
    found = {
        "python": platform.python_version(),
        "system": platform.platform(),
        "cores": str(cores()),
    }
    for package in packages:
        with suppress(metadata.PackageNotFoundError):  # Flower can run the app uninstalled.
            found[package] = metadata.version(package)
    return found
