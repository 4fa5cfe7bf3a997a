"""Features on disk, a row an image. The file only grows, so new images cost only their own time."""

import threading
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twopfl_flwr.data import cache
from twopfl_flwr.data.images import Integers
from twopfl_flwr.names import as_number

Rows = NDArray[np.floating[Any]]
# Given positions among the keys, yields their features in order, a few rows at a time.
Compute = Callable[[Integers], Iterable[Rows]]
_ENTRY = np.dtype([("key", "i8"), ("checksum", "i8"), ("width", "i8")])


class FeatureCache:
    """A row that is damaged, or half written, counts as missing."""

    def __init__(self, key: str, dtype: str) -> None:
        self._key, self._dtype, self._lock = key, np.dtype(dtype), threading.Lock()
        self._values: Rows = np.empty((0, 1), dtype)
        self._checked: dict[int, int] = {}  # Rows of `_values`, by key.

    def get(self, keys: Integers, compute: Compute) -> tuple[Rows, Integers]:
        """A memory-mapped array, and each key's row in it."""
        wanted = keys.tolist()
        with self._lock:
            if not all(map(self._checked.__contains__, wanted)):
                with cache.cache_folder("features", self._key) as folder:
                    self._complete(folder, keys, compute)
            return self._values, np.fromiter(map(self._checked.get, wanted), np.int64, len(keys))

    def _complete(self, folder: Path, keys: Integers, compute: Compute) -> None:
        self._open(folder, keys)
        _, firsts = np.unique(keys, return_index=True)
        missing = np.sort(firsts[~np.isin(keys[firsts], list(self._checked))])
        if not len(missing):
            return
        with (folder / "values").open("ab") as values, (folder / "index").open("ab") as index:
            values.truncate(self._values.nbytes)
            index.truncate(len(self._values) * _ENTRY.itemsize)
            coming = iter(keys[missing].tolist())
            for rows in compute(missing):
                for row in rows.astype(self._dtype):
                    values.write(row.data)
                    index.write(
                        np.array((next(coming), as_number(row.data), len(row)), _ENTRY).data
                    )
        self._open(folder, keys)

    def _open(self, folder: Path, keys: Integers) -> None:
        """Map the rows that both files hold, and check those of `keys` and of earlier calls."""
        values, index = folder / "values", folder / "index"
        for path in (values, index):
            path.touch()
        entries = np.fromfile(index, _ENTRY)
        width = max(1, int(np.median(entries["width"]))) if len(entries) else 1
        count = min(len(entries), values.stat().st_size // (width * self._dtype.itemsize))
        self._values = np.empty((0, width), self._dtype)
        if count:
            self._values = np.asarray(np.memmap(values, self._dtype, "r", shape=(count, width)))
        stored, before = entries[:count], self._checked
        self._checked = {}
        for row in np.flatnonzero(np.isin(stored["key"], [*before, *keys.tolist()])).tolist():
            key, checksum, _ = stored[row].item()
            if before.get(key) == row or as_number(self._values[row].data) == checksum:
                self._checked[key] = row


def feature_cache(key: str, dtype: str) -> FeatureCache:
    return _opened(cache.home(), key, dtype)


@lru_cache(maxsize=4)
def _opened(home: Path, key: str, dtype: str) -> FeatureCache:
    return FeatureCache(key, dtype)
