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
# One row a file. `version` is a digest of its name and stamp, or 0 if decoding failed.
_METADATA = np.dtype(
    [("version", "i8"), ("size", "i8", 2), ("digest", "i8"), ("patient", "i8"), ("extent", "f8", 2)]
)


@dataclass(frozen=True)
class Batch:
    """A folder's decoded files, one a row. Failures and non-images are black, with size 0."""

    pixels: Pixels
    metadata: NDArray[Any]
    scale: Scale | None  # The scale applied to images of more than 8 bits.
    failures: dict[int, str]  # Why a file could not be read, by position.

    @property
    def is_image(self) -> NDArray[np.bool_]:
        return np.asarray(self.metadata["size"][:, 0] > 0)


def read_batch(
    root: Path, stamps: dict[str, str], size: Size, scale: Scale | None, require_scale: bool
) -> Batch:
    """Decode the files that are new or have changed, and take the rest from the cache.

    Unless `require_scale`, a `scale` of None means the cached scale, or else a guessed one.
    """
    if (gib := len(stamps) * size[0] * size[1] * 3 / 2**30) > MAX_GIB:
        raise TwopflError(
            f"{len(stamps):,} images of {size[1]}×{size[0]} take up to {gib:.0f} GiB, over the "
            f"limit of {MAX_GIB} GiB. Lower dataset.size."
        )
    versions = [as_number(f"{file} {stamp}") for file, stamp in stamps.items()]
    with cache.cache_folder(root.resolve(), size) as folder:
        before = Batch(np.empty((0, *size, 1), np.uint8), np.empty(0, _METADATA), None, {})
        if found := cache.load(folder):
            pixels, arrays = found
            before = Batch(pixels, arrays["facts"], tuple(arrays["scale"].tolist()) or None, {})
        paths = [f"{root}/{file}" for file in stamps]
        if not require_scale:
            # A good guess saves decoding deep images a second time.
            scale = scale or (before.scale if found else _guess_scale(paths))
        # What failed is tried again, as the cause may have been a missing plug-in or a network.
        usable = before.metadata["version"].copy()
        if scale != before.scale:
            usable[~np.isnan(before.metadata["extent"][:, 0])] = 0
        if np.array_equal(usable, versions):
            return before
        rows = {version: row for row, version in enumerate(usable.tolist()) if version}
        return _build(folder, paths, versions, before, rows, scale)


def sample(paths: Sequence[str]) -> list[Decoded]:
    found = decode_all(paths[:: len(paths) // _SAMPLE + 1], (1, 1), None)
    return [one for one in found if not isinstance(one, str) and one.pixels is not None]


def decode_files(paths: Sequence[str], size: Size, scale: Scale | None) -> Iterator[Decoded | str]:
    """Decode on every core, and yield in the order of `paths`. A failure yields its reason."""
    step = max(1, min(_CHUNK, len(paths) // (4 * cores())))
    try:
        with _workers(len(paths)) as pool, ExitStack() as stack:
            # Only a few chunks ahead, so that a slow reader does not fill the memory.
            chunks = (
                pool.submit(decode_all, paths[start : start + step], size, scale)
                for start in range(0, len(paths), step)
            )
            ahead = deque(itertools.islice(chunks, 3 * cores()))
            # The progress bar starts a thread, so it comes after the workers are forked.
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
    """Processes for many files: small images decode mostly in Python, which holds the GIL."""
    if files < _PROCESSES_FROM or sys.platform != "linux":
        return ThreadPoolExecutor(cores())
    return ProcessPoolExecutor(cores(), multiprocessing.get_context("fork"), _tie_to_parent)


def _tie_to_parent() -> None:
    """Exit with the parent, as an orphan would hold the cache's lock. The parent handles Ctrl-C."""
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
    metadata, failures, channels = np.empty(len(paths), _METADATA), {}, 1
    black = np.zeros((*size, 1), np.uint8)
    with cache.new_pixel_file(folder) as output:
        for row, version in enumerate(versions):
            if version in rows:
                pixels, metadata[row] = before.pixels[rows[version]], before.metadata[rows[version]]
            else:
                if isinstance(one := next(new), str):
                    failures[row], one, version = one, Decoded(None), 0
                pixels = black if one.pixels is None else one.pixels
                metadata[row] = (
                    version,
                    one.size,
                    one.digest,
                    patient_number(one.patient),
                    one.extent,
                )
            if channels == 1 and not is_grey(pixels):
                channels = 3
                _expand_to_rgb(output, row, size[0] * size[1])
            expanded = pixels.repeat(3, 2) if pixels.shape[2] < channels else pixels[..., :channels]
            output.write(expanded.tobytes())
        next(new, None)  # Lets the bar close.
        arrays: cache.Arrays = {"facts": metadata, "scale": np.array(scale or ())}
        return Batch(
            cache.save(output, (len(paths), *size, channels), arrays), metadata, scale, failures
        )


def _expand_to_rgb(output: BinaryIO, rows: int, area: int) -> None:
    """Convert the grey images written so far to RGB. Going backwards overwrites no unread one."""
    for row in reversed(range(rows)):
        output.seek(row * area)
        grey = np.frombuffer(output.read(area), np.uint8)
        output.seek(3 * row * area)
        output.write(grey.repeat(3).tobytes())
    output.seek(3 * rows * area)
