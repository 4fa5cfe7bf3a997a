"""Writing files so that a kill, a power cut or a full disk leaves the old version whole."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from twopfl_flwr.errors import TwopflError


def write_whole(path: Path, content: bytes, mode: int = 0o666) -> None:
    partial = path.with_name(f"{path.name}.part")
    with explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.unlink(missing_ok=True)
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def checksum(parts: Iterable[Any]) -> str:
    """Of bytes or contiguous arrays."""
    total = xxhash.xxh3_64()
    for part in parts:
        total.update(part)
    return total.hexdigest()


def append(path: Path, content: bytes) -> None:
    with explained(path), path.open("ab") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TwopflError(
            f"Cannot write {path} ({error.strerror}). Make room, or choose another place."
        ) from error
