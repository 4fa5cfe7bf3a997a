"""Decodes image files once, in parallel, into a file that is then mapped into memory."""

import json
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock

from twopfl_flwr.data.decode import Decoded, Size, decode_all, is_grey
from twopfl_flwr.data.images import Integers, Pixels
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.host import cores, stop_with_parent
from twopfl_flwr.names import digest

MAX_GIB = 32
CACHE_VARIABLE = "TWOPFL_CACHE"
_VERSION = 1  # Raise it when decoding changes.
_CHUNK = 128
# Below this many files, starting processes costs more than they save.
_PROCESSES_FROM = 1000


@dataclass(frozen=True)
class Batch:
    pixels: Pixels
    sizes: Integers  # Each file's own height and width.
    failures: dict[int, str]  # Why a file could not be read, by position. Its pixels are black.


@contextmanager
def cache_folder(*key: object) -> Iterator[Path]:
    """A folder for this key alone, held by one process at a time and closed to other users."""
    home = Path(os.environ.get(CACHE_VARIABLE) or Path.home() / ".cache/twopfl/decoded")
    folder = home / digest(repr((_VERSION, *key)))
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            yield folder
    except OSError as error:
        raise TwopflError(
            f"Cannot keep decoded images in {home} ({error.strerror}). "
            f"Make room there, or set {CACHE_VARIABLE} to another folder."
        ) from error


def stamp(status: os.stat_result) -> str:
    """Changes whenever the file does, even if a copy restores its modification time."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def read_images(root: Path, files: Sequence[str], stamps: Sequence[str], size: Size) -> Batch:
    """Only new and changed files are decoded."""
    if (gib := len(files) * size[0] * size[1] * 3 / 2**30) > MAX_GIB:
        raise TwopflError(
            f"{len(files):,} images of {size[1]}×{size[0]} take up to {gib:.0f} GiB, over the "
            f"limit of {MAX_GIB} GiB. Lower dataset.size."
        )
    keys = [f"{file} {mark}" for file, mark in zip(files, stamps, strict=True)]
    with cache_folder(root.resolve(), size) as folder:
        path = folder / digest("\0".join(keys))
        # What failed is tried again, as the cause may have been a missing plug-in or a network.
        if path.with_suffix(".pixels").exists() and not (batch := _open(path, size)).failures:
            return batch
        _build(path, [f"{root}/{file}" for file in files], keys, size)
        return _open(path, size)


def decode_files(paths: Sequence[str], size: Size) -> Iterator[Decoded | str]:
    """In order, on every core, with a bar on a terminal."""
    step = max(1, min(_CHUNK, len(paths) // (4 * cores())))
    starts: Iterable[int] = range(0, len(paths), step)
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track

        title = f"Reading {len(paths):,} images"
        starts = track(starts, title, console=Console(stderr=True), transient=True)
    with _workers(len(paths)) as pool:
        # Only a few chunks ahead, so that a slow reader does not fill the memory.
        ahead: deque[Future[list[Decoded | str]]] = deque()
        for start in starts:
            ahead.append(pool.submit(decode_all, paths[start : start + step], size))
            if len(ahead) > 3 * cores():
                yield from ahead.popleft().result()
        while ahead:
            yield from ahead.popleft().result()


def _workers(files: int) -> Executor:
    """Small images are decoded mostly in Python, where threads would take turns."""
    if files < _PROCESSES_FROM or sys.platform != "linux":
        return ThreadPoolExecutor(cores())
    return ProcessPoolExecutor(cores(), multiprocessing.get_context("fork"), _tie_to_parent)


def _tie_to_parent() -> None:
    """An orphan would hold the cache's lock for ever. Ctrl-C is the parent's to handle."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    stop_with_parent()


def _open(path: Path, size: Size) -> Batch:
    sizes = np.load(path.with_suffix(".npy"))
    pixels = np.memmap(path.with_suffix(".pixels"), np.uint8, "r").reshape(len(sizes), *size, -1)
    failures = json.loads(path.with_suffix(".failures").read_bytes())
    return Batch(np.asarray(pixels), sizes, dict(failures))


def _earlier(folder: Path, size: Size) -> dict[str, Decoded]:
    found = {}
    for path in folder.glob("*.pixels"):
        batch = _open(path, size)
        keys = json.loads(path.with_suffix(".keys").read_bytes())
        for row, (key, own_size) in enumerate(zip(keys, batch.sizes.tolist(), strict=True)):
            if row not in batch.failures:
                found[key] = batch.pixels[row], (own_size[0], own_size[1])
    return found


def _build(path: Path, files: list[str], keys: list[str], size: Size) -> None:
    earlier = _earlier(path.parent, size)
    new = decode_files([f for f, key in zip(files, keys, strict=True) if key not in earlier], size)
    sizes, failures, channels = [], [], 1
    partial = path.with_suffix(".part")
    with partial.open("w+b") as output:
        for row, key in enumerate(keys):
            outcome = earlier.get(key) or next(new)
            if isinstance(outcome, str):
                failures.append((row, outcome))
                outcome = np.zeros((*size, 1), np.uint8), (0, 0)
            pixels, own_size = outcome
            if channels == 1 and not is_grey(pixels):
                channels = 3
                _widen(output, row, size[0] * size[1])
            widened = pixels.repeat(3, 2) if pixels.shape[2] < channels else pixels[..., :channels]
            output.write(widened.tobytes())
            sizes.append(own_size)
        next(new, None)  # Lets the bar close.
        output.flush()
        os.fsync(output.fileno())
    del earlier
    # The pixels go first and come last, so that their presence vouches for the rest.
    for stale in [*path.parent.glob("*.pixels"), *path.parent.glob("*.*")]:
        if stale != partial:
            stale.unlink(missing_ok=True)
    np.save(path.with_suffix(".npy"), np.array(sizes, np.int64))
    path.with_suffix(".keys").write_text(json.dumps(keys))
    path.with_suffix(".failures").write_text(json.dumps(failures))
    partial.replace(path.with_suffix(".pixels"))


def _widen(output: BinaryIO, rows: int, area: int) -> None:
    """Turn the grey images written so far to colour in place, which works from the last back."""
    for row in reversed(range(rows)):
        output.seek(row * area)
        grey = np.frombuffer(output.read(area), np.uint8)
        output.seek(3 * row * area)
        output.write(grey.repeat(3).tobytes())
    output.seek(3 * rows * area)
