"""Images in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from twopfl_flwr.config.schema import Scale
from twopfl_flwr.data.scales import SiteScale
from twopfl_flwr.names import as_number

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

    def as_pil(self, position: int) -> Image.Image:
        pixels = self[position : position + 1].pixels()[0]
        return Image.fromarray(pixels if self._channels == 3 else pixels[..., 0])

    def chunks(self) -> Iterator[Pixels]:
        """The pixels, without a second copy of them all in memory."""
        return (self[start : start + 256].pixels() for start in range(0, len(self), 256))

    def digests(self) -> Integers:
        """Equal for images that a model cannot tell apart."""
        rows = (as_number(row.data) for chunk in self.chunks() for row in chunk)
        return np.fromiter(rows, np.int64, len(self))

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
    # A digest of each image's file or array. Splits go by these or, without them, by position.
    keys: Integers | None = None
    # By image, numbers that tie it to others: its pixels' digest, then its patient's, or 0.
    links: Integers | None = None
    repeated: NDArray[np.bool_] | None = None  # Another site trains on a copy of it.

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, positions: Integers | slice) -> "Labelled":
        columns: dict[str, Any] = {name: part[positions] for name, part in self.columns.items()}
        return Labelled(self.images[positions], **columns)

    @property
    def columns(self) -> dict[str, NDArray[Any]]:
        """All that it has for each image, but the pixels."""
        found = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        return {name: column for name, column in found.items() if column is not None}

    def only_labelled(self) -> "Labelled":
        return self[np.flatnonzero(self.labels != UNLABELLED)]

    def before_requests(self) -> "Labelled":
        """Without the labels that came from a label-next list."""
        if self.requested is None:
            return self
        return replace(self, labels=np.where(self.requested, UNLABELLED, self.labels))

    def grouping(self) -> tuple[Integers, Integers]:
        """Each image's group, from 0 up in order of content, and each group's highest label."""
        groups = np.arange(len(self)) if self.groups is None else self.groups
        distinct, members = np.unique(groups, return_inverse=True)
        if self.keys is not None:
            lowest = np.full(len(distinct), np.iinfo(np.int64).max)
            # The lowest of a patient's many keys would put the patient first, and could be deleted.
            patients = 0 if self.links is None else self.links[:, 1:].max(1, initial=0)
            np.minimum.at(lowest, members, np.where(patients, patients, self.keys))
            members = np.argsort(np.argsort(lowest, kind="stable"))[members]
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
    own_scale: SiteScale | None = None  # If it has deep images, the scale that suits them,
    scale: Scale | None = None  # and the one that they were given.
    fingerprint: int = 0  # Changes with any image, label, patient or split.
    repeats: int = 0  # Test and validation images that were left out, as training has them.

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
    """Set aside one in `step` of each class's images, or groups. With no seed, runs compare.

    Unlabelled images of a group that is set aside end up on neither side.
    """
    members, labels = data.before_requests().grouping()
    ranks = rank_in_class(labels)
    if data.keys is None:
        chosen = ranks % step == step - 1
    else:
        groups = np.bincount(labels + 1)[labels + 1]
        # A class of few patients gives one of them, if it has the images to spare.
        can_spare = (groups > 1) & (np.bincount(labels[members] + 1)[labels + 1] >= step)
        chosen = ranks < np.maximum(groups // step, can_spare)
    aside = (chosen & (labels != UNLABELLED))[members]
    return data[np.flatnonzero(~aside)], data[np.flatnonzero(aside)].only_labelled()
