"""Caches decoded pixels in a memory-mapped file. A damaged cache counts as missing."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from twopfl_flwr.data.images import Pixels
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.names import digest
from twopfl_flwr.storage import checksum

CACHE_VARIABLE = "TWOPFL_CACHE"
_VERSION = 2  # Raise it when decoding changes.
_INDEX = "index.npz"
Arrays = dict[str, NDArray[Any]]


def home() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or Path.home() / ".cache/twopfl/decoded")


@contextmanager
def cache_folder(*key: object) -> Iterator[Path]:
    """This key's cache folder, locked against other processes and closed to other users."""
    folder = home() / digest(repr((_VERSION, *key)))
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            yield folder
    except OSError as error:
        raise TwopflError(
            f"Cannot keep decoded images in {home()} ({error.strerror}). "
            f"Make room there, or set {CACHE_VARIABLE} to another folder."
        ) from error


def stamp(status: os.stat_result) -> str:
    """Changes whenever the file does, even if a copy restores its modification time."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def new_pixel_file(folder: Path) -> BinaryIO:
    """The name is random, because an earlier file may still be memory-mapped."""
    return (folder / f"{secrets.token_hex(8)}.pixels").open("x+b")


def save(file: BinaryIO, shape: tuple[int, ...], arrays: Arrays) -> Pixels:
    """Make `file` and its `arrays` the folder's current entry, and delete older pixel files."""
    file.flush()
    path = Path(file.name)
    pixels = np.asarray(np.memmap(path, np.uint8, "r", shape=shape))
    about = {"pixels": path.name, "shape": shape, "checksum": checksum([pixels])}
    np.savez(path.with_name(_INDEX), **about, **arrays)  # type: ignore[arg-type]
    for stale in set(path.parent.glob("*.pixels")) - {path}:
        with suppress(PermissionError):  # Windows cannot delete a mapped file.
            stale.unlink()
    return pixels


def load(folder: Path) -> tuple[Pixels, Arrays] | None:
    try:
        with (folder / _INDEX).open("rb") as file:
            arrays = dict(np.load(file))  # A zip file has checksums of its own.
        shape = tuple(arrays["shape"])
        pixels = np.asarray(np.memmap(folder / str(arrays["pixels"]), np.uint8, "r", shape=shape))
        return (pixels, arrays) if checksum([pixels]) == arrays["checksum"] else None
    except Exception:  # Damage can make the zip reader raise anything.
        return None
