"""Reads an .npz file in MedMNIST's layout."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twopfl_flwr.data.images import Dataset, Images, Integers, Labelled
from twopfl_flwr.errors import TwopflError

MAX_UNPACKED_GIB = 32
MAX_CLASSES = 1000
_SPLITS = ("train", "val", "test")
_LAYOUT = (
    "train_images, train_labels, test_images, test_labels and optionally val_images, val_labels"
)


def read_npz(path: Path) -> Dataset:
    arrays = _unpack(path)
    has_val = any(arrays[name].size for name in arrays if name.startswith("val_"))
    splits = {split: _split(path, arrays, split) for split in _SPLITS if split != "val" or has_val}
    if len({part.images.shape for part in splits.values()}) > 1:
        shapes = ", ".join(f"{split} {part.images.shape}" for split, part in splits.items())
        raise TwopflError(f"{path}: image shapes differ ({shapes}). Resize them to one shape.")

    values = np.unique(np.concatenate([part.labels for part in splits.values()]))
    if not 2 <= len(values) <= MAX_CLASSES:
        raise TwopflError(
            f"{path} has {len(values)} distinct labels. Give it 2 to {MAX_CLASSES} classes."
        )
    numbered = {
        split: Labelled(part.images, np.searchsorted(values, part.labels))
        for split, part in splits.items()
    }
    return Dataset(
        tuple(map(str, values)), numbered["train"], numbered.get("val"), numbered["test"]
    )


def _unpack(path: Path) -> dict[str, NDArray[Any]]:
    if not path.is_file():
        raise TwopflError(f"There is no file {path}. Set dataset.root to an .npz file.")
    wanted = {f"{split}_{kind}" for split in _SPLITS for kind in ("images", "labels")}
    try:
        with zipfile.ZipFile(path) as archive:
            gib = sum(entry.file_size for entry in archive.infolist()) / 2**30
        if gib > MAX_UNPACKED_GIB:
            raise TwopflError(
                f"{path} unpacks to {gib:.0f} GiB, over the limit of {MAX_UNPACKED_GIB} GiB. "
                "Use fewer or smaller images."
            )
        with np.load(path, allow_pickle=False) as file:
            return {name.lower(): np.asarray(file[name]) for name in file if name.lower() in wanted}
    except (OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise TwopflError(
            f"Cannot read {path} ({error}). Copy it again, or save plain numeric arrays with "
            "numpy.savez."
        ) from error


def _split(path: Path, arrays: dict[str, NDArray[Any]], split: str) -> Labelled:
    for name in (f"{split}_images", f"{split}_labels"):
        if name not in arrays or arrays[name].size == 0:
            raise TwopflError(f"{path}: {name} is missing or empty. It must hold {_LAYOUT}.")
    images = _images(f"{path}: {split}_images", arrays[f"{split}_images"])
    labels = _labels(f"{path}: {split}_labels", arrays[f"{split}_labels"])
    if len(images) != len(labels):
        raise TwopflError(
            f"{path}: {split} has {len(images)} images but {len(labels)} labels. "
            "Give each image one label."
        )
    return Labelled(images, labels)


def _images(where: str, pixels: NDArray[Any]) -> Images:
    if pixels.ndim != 3 and not (pixels.ndim == 4 and pixels.shape[3] in (1, 3)):
        raise TwopflError(
            f"{where} has shape {pixels.shape}. Save 2D images as (n, height, width) or "
            "(n, height, width, 3); 3D volumes are not supported."
        )
    if pixels.dtype != np.uint8:
        raise TwopflError(f"{where} is {pixels.dtype}. Scale it to 0–255 and save it as uint8.")
    return Images.of(pixels)


def _labels(where: str, labels: NDArray[Any]) -> Integers:
    if labels.ndim == 0 or labels.size != len(labels):
        raise TwopflError(
            f"{where} has shape {labels.shape}. Save one class number an image, as (n,) or "
            "(n, 1); multi-label data is not supported."
        )
    if labels.dtype.kind not in "biuf" or not np.all((labels >= 0) & (labels == labels // 1)):
        raise TwopflError(f"{where} must hold whole numbers from 0 up. Number the classes.")
    return labels.reshape(-1).astype(np.int64)
