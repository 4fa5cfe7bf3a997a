"""Images in memory."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # image, height, width, channel
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Images:
    """Some rows of a pixel array. Selecting copies no pixels, so clients add no memory."""

    _pixels: Pixels
    _rows: Integers

    @classmethod
    def of(cls, pixels: Pixels) -> "Images":
        with_channels = pixels[..., None] if pixels.ndim == 3 else pixels
        return cls(np.ascontiguousarray(with_channels), np.arange(len(pixels)))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, positions: Integers | slice) -> "Images":
        return Images(self._pixels, self._rows[positions])

    @property
    def shape(self) -> tuple[int, int, int]:
        """Height, width and channels."""
        _, height, width, channels = self._pixels.shape
        return height, width, channels

    def pixels(self) -> Pixels:
        return self._pixels.take(self._rows, axis=0)


@dataclass(frozen=True)
class Labelled:
    images: Images
    labels: Integers

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, positions: Integers | slice) -> "Labelled":
        return Labelled(self.images[positions], self.labels[positions])


@dataclass(frozen=True, eq=False)
class Dataset:
    classes: tuple[str, ...]
    train: Labelled
    val: Labelled | None
    test: Labelled


def rank_in_class(labels: Integers) -> Integers:
    """For each image, how many earlier images share its label."""
    order = np.argsort(labels, kind="stable")
    ordered = labels[order]
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(ordered, ordered)
    return ranks


def split_every(step: int, data: Labelled) -> tuple[Labelled, Labelled]:
    """Set aside every `step`-th image of each class. No seed is involved, so runs compare."""
    aside = rank_in_class(data.labels) % step == step - 1
    return data[np.flatnonzero(~aside)], data[np.flatnonzero(aside)]
