"""The label-next list's files. A run writes them, and the labelling page and the next run read."""

from pathlib import Path

from filelock import FileLock

LIST_NAME = "label-next"
OFFERED = f".{LIST_NAME}.classes"  # The classes that are valid in the list beside it, one a line.
RUN_SCALE = f".{LIST_NAME}.scale"  # On which the run saw deep images.


def lock(folder: Path) -> FileLock:
    return FileLock(folder / f".{LIST_NAME}.lock")


def receipt(path: Path) -> Path:
    """It holds the digest of the list as a run wrote it."""
    return path.with_name(f".{path.name}.sha256")
