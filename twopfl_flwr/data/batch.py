"""Decodes a folder's image files in parallel, each only once."""

import itertools
import multiprocessing
import signal
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from twopfl_flwr.config.schema import Scale
from twopfl_flwr.console import progress
from twopfl_flwr.data import cache, scales
from twopfl_flwr.data.decode import Decoded, Size, decode_all, is_grey
from twopfl_flwr.data.images import Pixels
from twopfl_flwr.data.limits import MAX_GIB
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.host import cores, stop_with_parent
from twopfl_flwr.names import as_number, patient_number

_CHUNK = 128
_SAMPLE = 16
# Below this many files, starting processes costs more than they save.
_PROCESSES_FROM = 1000
# What is known of each file. `version` stands for its name and stamp, and is 0 if it failed.
_FACTS = np.dtype(
    [("version", "i8"), ("size", "i8", 2), ("digest", "i8"), ("patient", "i8"), ("extent", "f8", 2)]
)


@dataclass(frozen=True)
class Batch:
    """A row for each file. One that failed, or is no image, is black and has no size."""

    pixels: Pixels
    facts: NDArray[Any]
    scale: Scale | None  # That of its deep images.
    failures: dict[int, str]  # Why a file could not be read, by position.

    @property
    def is_image(self) -> NDArray[np.bool_]:
        return np.asarray(self.facts["size"][:, 0] > 0)


def read_batch(
    root: Path, stamps: dict[str, str], size: Size, scale: Scale | None, insist: bool
) -> Batch:
    """Only new and changed files are decoded. Unless we `insist` on it, any scale will do."""
    if (gib := len(stamps) * size[0] * size[1] * 3 / 2**30) > MAX_GIB:
        raise TwopflError(
            f"{len(stamps):,} images of {size[1]}×{size[0]} take up to {gib:.0f} GiB, over the "
            f"limit of {MAX_GIB} GiB. Lower dataset.size."
        )
    versions = [as_number(f"{file} {mark}") for file, mark in stamps.items()]
    with cache.cache_folder(root.resolve(), size) as folder:
        before = Batch(np.empty((0, *size, 1), np.uint8), np.empty(0, _FACTS), None, {})
        if found := cache.load(folder):
            pixels, arrays = found
            before = Batch(pixels, arrays["facts"], tuple(arrays["scale"].tolist()) or None, {})
        paths = [f"{root}/{file}" for file in stamps]
        if not insist:
            # A good guess saves decoding deep images a second time.
            scale = scale or (before.scale if found else _guess_scale(paths))
        # What failed is tried again, as the cause may have been a missing plug-in or a network.
        usable = before.facts["version"].copy()
        if scale != before.scale:
            usable[~np.isnan(before.facts["extent"][:, 0])] = 0
        if np.array_equal(usable, versions):
            return before
        rows = {version: row for row, version in enumerate(usable.tolist()) if version}
        return _build(folder, paths, versions, before, rows, scale)


def sample(paths: Sequence[str]) -> list[Decoded]:
    found = decode_all(paths[:: len(paths) // _SAMPLE + 1], (1, 1), None)
    return [one for one in found if not isinstance(one, str) and one.pixels is not None]


def decode_files(paths: Sequence[str], size: Size, scale: Scale | None) -> Iterator[Decoded | str]:
    """In order, on every core."""
    step = max(1, min(_CHUNK, len(paths) // (4 * cores())))
    try:
        with _workers(len(paths)) as pool, ExitStack() as stack:
            # Only a few chunks ahead, so that a slow reader does not fill the memory.
            chunks = (
                pool.submit(decode_all, paths[start : start + step], size, scale)
                for start in range(0, len(paths), step)
            )
            ahead = deque(itertools.islice(chunks, 3 * cores()))
            # Only now, as the bar has a thread, and the workers must be forked without one.
            advance = stack.enter_context(progress(f"Reading {len(paths):,} images", len(paths)))
            while ahead:
                ahead.extend(itertools.islice(chunks, 1))
                yield from (found := ahead.popleft().result())
                advance(len(found))
    except BrokenExecutor as error:
        raise TwopflError(
            "A process that was reading the images was killed, most likely for lack of memory. "
            "Free some, or make the largest images smaller."
        ) from error


def _guess_scale(paths: Sequence[str]) -> Scale | None:
    return scales.fit(np.array([one.extent for one in sample(paths)]).reshape(-1, 2))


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


def _build(
    folder: Path,
    paths: list[str],
    versions: list[int],
    before: Batch,
    rows: dict[int, int],
    scale: Scale | None,
) -> Batch:
    size = before.pixels.shape[1], before.pixels.shape[2]
    missing = [path for path, version in zip(paths, versions, strict=True) if version not in rows]
    new = decode_files(missing, size, scale)
    facts, failures, channels = np.empty(len(paths), _FACTS), {}, 1
    black = np.zeros((*size, 1), np.uint8)
    with cache.new_pixel_file(folder) as output:
        for row, version in enumerate(versions):
            if version in rows:
                pixels, facts[row] = before.pixels[rows[version]], before.facts[rows[version]]
            else:
                if isinstance(one := next(new), str):
                    failures[row], one, version = one, Decoded(None), 0
                pixels = black if one.pixels is None else one.pixels
                facts[row] = version, one.size, one.digest, patient_number(one.patient), one.extent
            if channels == 1 and not is_grey(pixels):
                channels = 3
                _widen(output, row, size[0] * size[1])
            widened = pixels.repeat(3, 2) if pixels.shape[2] < channels else pixels[..., :channels]
            output.write(widened.tobytes())
        next(new, None)  # Lets the bar close.
        arrays: cache.Arrays = {"facts": facts, "scale": np.array(scale or ())}
        return Batch(
            cache.save(output, (len(paths), *size, channels), arrays), facts, scale, failures
        )


def _widen(output: BinaryIO, rows: int, area: int) -> None:
    """Turn the grey images written so far to colour in place, which works from the last back."""
    for row in reversed(range(rows)):
        output.seek(row * area)
        grey = np.frombuffer(output.read(area), np.uint8)
        output.seek(3 * row * area)
        output.write(grey.repeat(3).tobytes())
    output.seek(3 * rows * area)
