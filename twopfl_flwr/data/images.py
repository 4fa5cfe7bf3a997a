"""Images in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # image, height, width, channel
Integers = NDArray[np.int64]
UNLABELLED = -1
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class Images:
    """Some rows of a pixel array. Selecting copies no pixels, so clients add no memory."""

    _pixels: Pixels
    _rows: Integers
    _channels: int
    _files: Sequence[str] | None

    @classmethod
    def of(cls, pixels: Pixels, files: Sequence[str] | None = None) -> "Images":
        pixels = np.ascontiguousarray(pixels[..., None] if pixels.ndim == 3 else pixels)
        return cls(pixels, np.arange(len(pixels)), pixels.shape[3], files)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, positions: Integers | slice) -> "Images":
        return replace(self, _rows=self._rows[positions])

    @property
    def shape(self) -> tuple[int, int, int]:
        """Height, width and channels."""
        _, height, width, _ = self._pixels.shape
        return height, width, self._channels

    @property
    def source(self) -> Pixels:
        """The whole array that these are rows of."""
        return self._pixels

    def from_source(self, source: NDArray[Any]) -> "Images":
        """The same rows of another array, such as one of features."""
        return replace(self, _pixels=source, _channels=source.shape[3])

    def with_channels(self, channels: int) -> "Images":
        return replace(self, _channels=channels)

    def pixels(self) -> Pixels:
        pixels = self._pixels.take(self._rows, axis=0)
        if pixels.shape[3] == self._channels:
            return pixels
        if self._channels == 3:
            return pixels.repeat(3, axis=3)
        grey: Pixels = np.rint(pixels @ _LUMA).astype(np.uint8)
        return grey[..., None]

    def save(self, path: Path) -> None:
        """As an .npy file, without a second copy in memory."""
        path.unlink(missing_ok=True)
        with path.open("wb") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (len(self), *self.shape)}
            np.lib.format.write_array_header_1_0(file, header)
            for start in range(0, len(self), 256):
                file.write(self[start : start + 256].pixels().tobytes())

    def names(self) -> list[str]:
        """Each image's file or, if it came in an array, its row."""
        return [self._files[row] if self._files else str(row) for row in self._rows.tolist()]


@dataclass(frozen=True)
class Labelled:
    images: Images
    labels: Integers  # Class numbers, or UNLABELLED.
    groups: Integers | None = None  # Images that share a number stay on one side of every split.
    # Labelled at a model's request. These are hard cases, so they never serve to score one.
    requested: NDArray[np.bool_] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, positions: Integers | slice) -> "Labelled":
        groups = None if self.groups is None else self.groups[positions]
        requested = None if self.requested is None else self.requested[positions]
        return Labelled(self.images[positions], self.labels[positions], groups, requested)

    def before_requests(self) -> "Labelled":
        if self.requested is None:
            return self
        return replace(self, labels=np.where(self.requested, UNLABELLED, self.labels))

    def grouping(self) -> tuple[Integers, Integers]:
        """Each image's group, from 0 up, and each group's label: the highest in it."""
        if self.groups is None:
            return np.arange(len(self)), self.labels
        distinct, members = np.unique(self.groups, return_inverse=True)
        labels = np.full(len(distinct), UNLABELLED)
        np.maximum.at(labels, members, self.labels)
        return members, labels


@dataclass(frozen=True, eq=False)
class Dataset:
    classes: tuple[str, ...]
    train: Labelled
    val: Labelled | None
    test: Labelled | None
    folder: Path | None = None  # Where the image files are, if it came from files.

    @property
    def splits(self) -> dict[str, Labelled]:
        parts = {"train": self.train, "val": self.val, "test": self.test}
        return {name: part for name, part in parts.items() if part is not None}

    def with_splits(self, splits: dict[str, Labelled]) -> "Dataset":
        return replace(self, train=splits["train"], val=splits.get("val"), test=splits.get("test"))

    def with_images(self, change: Callable[[Images], Images]) -> "Dataset":
        splits = self.splits.items()
        return self.with_splits({name: replace(s, images=change(s.images)) for name, s in splits})

    def with_channels(self, channels: int) -> "Dataset":
        return self.with_images(lambda images: images.with_channels(channels))


def rank_in_class(labels: Integers) -> Integers:
    """For each image, how many earlier images share its label."""
    order = np.argsort(labels, kind="stable")
    ordered = labels[order]
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(ordered, ordered)
    return ranks


def split_every(step: int, data: Labelled) -> tuple[Labelled, Labelled]:
    """Set aside every `step`-th image, or group, of each class. With no seed, runs compare.

    Unlabelled images of a group that is set aside end up on neither side.
    """
    members, labels = data.before_requests().grouping()
    aside = ((rank_in_class(labels) % step == step - 1) & (labels != UNLABELLED))[members]
    return data[np.flatnonzero(~aside)], data[np.flatnonzero(aside & (data.labels != UNLABELLED))]
