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
    """A view of rows of a pixel array. Indexing copies no pixels, so clients add no memory."""

    _pixels: Pixels
    _rows: Integers
    _channels: int
    _files: Sequence[str] | None
    _change: Callable[[NDArray[Any]], NDArray[Any]] | None = None  # Applied as they are read.
    # For features: by each image's row, where each of its views lies in `_pixels`.
    _views: Integers | None = None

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

    def encoded(self, features: NDArray[Any], views: Integers) -> "Images":
        """The same images as rows of `features`. `views` says which, the plain one first."""
        return Images(features, np.arange(len(self)), features.shape[3], self.names(), None, views)

    def with_random_views(self, rng: np.random.Generator) -> "Images":
        """Of features: half stay plain, and the others are one of their augmented views."""
        assert self._views is not None
        views = self._views[self._rows]
        if (others := views.shape[1] - 1) == 0:
            return self
        drawn = rng.integers(1 - others, others + 1, len(self)).clip(0)
        return replace(
            self, _rows=np.arange(len(self)), _views=np.take_along_axis(views, drawn[:, None], 1)
        )

    def changed(self, change: Callable[[NDArray[Any]], NDArray[Any]]) -> "Images":
        return replace(self, _change=change)

    def with_levels(self, table: NDArray[np.uint8]) -> "Images":
        """`table` says, for each channel, what each level becomes."""
        return self.changed(lambda pixels: table[np.arange(len(table)), pixels])

    def with_channels(self, channels: int) -> "Images":
        return replace(self, _channels=channels)

    def pixels(self) -> Pixels:
        return self._change(self._unchanged()) if self._change else self._unchanged()

    def _unchanged(self) -> Pixels:
        rows = self._rows if self._views is None else self._views[self._rows, 0]
        pixels = self._pixels.take(rows, axis=0)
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
        """A digest of each image's pixels, as the model sees them."""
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
    # Labelled through a label-next list. These are hard cases, so they are never used for scoring.
    requested: NDArray[np.bool_] | None = None
    # A digest of each image's file or array. Splits order images by it, or by position if None.
    keys: Integers | None = None
    # Ids that link an image to others: a digest of its pixels, then its patient ids (0 for none).
    links: Integers | None = None
    repeated: NDArray[np.bool_] | None = None  # Another site trains on a copy of it.

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, positions: Integers | slice) -> "Labelled":
        columns: dict[str, Any] = {name: part[positions] for name, part in self.columns.items()}
        return Labelled(self.images[positions], **columns)

    @property
    def digests(self) -> Integers:
        """Of each image's pixels, once `repeats.prepared` has taken them."""
        assert self.links is not None
        return self.links[:, 0]

    @property
    def columns(self) -> dict[str, NDArray[Any]]:
        """The per-image arrays that are set, other than the pixels."""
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
        """Each image's group number, and each group's highest label.

        With `keys`, groups are numbered in order of content, so that file order does not matter.
        """
        groups = np.arange(len(self)) if self.groups is None else self.groups
        distinct, members = np.unique(groups, return_inverse=True)
        if self.keys is not None:
            lowest = np.full(len(distinct), np.iinfo(np.int64).max)
            # Order patients by id. By lowest key, those with many images would come first, and
            # deleting one image could move them.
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
    # The scale that fits its images of more than 8 bits, if any.
    own_scale: SiteScale | None = None
    scale: Scale | None = None  # The scale that was applied to them.
    fingerprint: int = 0  # Changes with any image, label, patient or split.
    # Test and validation images dropped for repeating a training image or patient.
    repeats: int = 0
    sample: Labelled | None = None  # Answers to the random part of a label-next list, for scoring.

    @property
    def scored(self) -> list[Labelled]:
        """The splits that give the final score and nothing else."""
        return [part for part in (self.test, self.sample) if part]

    @property
    def splits(self) -> dict[str, Labelled]:
        parts = {"train": self.train, "val": self.val, "test": self.test, "sample": self.sample}
        return {name: part for name, part in parts.items() if part is not None}

    def with_splits(self, splits: dict[str, Labelled]) -> "Dataset":
        val, test, sample = map(splits.get, ("val", "test", "sample"))
        return replace(self, train=splits["train"], val=val, test=test, sample=sample)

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
    """Set aside one in `step` of each class's groups. It uses no seed, so that runs are comparable.

    Unlabelled images of a group that is set aside end up on neither side.
    """
    members, labels = data.before_requests().grouping()
    ranks = rank_in_class(labels)
    if data.keys is None:
        chosen = ranks % step == step - 1
    else:
        groups = np.bincount(labels + 1)[labels + 1]
        # A class with few groups still gives one, if it has at least `step` images.
        can_spare = (groups > 1) & (np.bincount(labels[members] + 1)[labels + 1] >= step)
        chosen = ranks < np.maximum(groups // step, can_spare)
    aside = (chosen & (labels != UNLABELLED))[members]
    return data[np.flatnonzero(~aside)], data[np.flatnonzero(aside)].only_labelled()
