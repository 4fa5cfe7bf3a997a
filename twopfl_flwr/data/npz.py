"""Reads an .npz file in MedMNIST's layout."""

import shutil
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from twopfl_flwr.data import cache
from twopfl_flwr.data.images import UNLABELLED, Dataset, Images, Integers, Labelled
from twopfl_flwr.data.limits import MAX_GIB
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.names import canonical

_SPLITS = ("train", "val", "test")
_UNREADABLE = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error)
_MAPPED_FROM = 2**28  # Bytes.
_LAYOUT = "train_images and train_labels, and may hold the same for val and test"


def read_npz(path: Path) -> Dataset:
    arrays = _unpack(path)
    names = arrays.pop("classes", None)
    given = {name.partition("_")[0] for name, array in arrays.items() if array.size} or {"train"}
    splits = {split: _split(path, arrays, split) for split in _SPLITS if split in given}
    if len({part.images.shape for part in splits.values()}) > 1:
        shapes = ", ".join(f"{split} {part.images.shape}" for split, part in splits.items())
        raise TwopflError(f"{path}: image shapes differ ({shapes}). Resize them to one shape.")

    values = np.unique(np.concatenate([[UNLABELLED], *(part.labels for part in splits.values())]))
    for split, part in splits.items():
        numbered = Labelled(part.images, np.searchsorted(values, part.labels) - 1)
        splits[split] = numbered if split == "train" else numbered.only_labelled()
    if names is not None and (
        names.dtype.kind != "U" or names.ndim != 1 or len(names) <= values[-1]
    ):
        raise TwopflError(f"{path}: classes must be a list of names, with one for each label.")
    classes = tuple(str(value if names is None else names[value]) for value in values[1:])
    if len(set(map(canonical, classes))) < len(classes):
        raise TwopflError(f"{path}: classes holds one name twice. Give each class its own.")
    train = splits.get("train", next(iter(splits.values()))[:0])
    return Dataset(classes, train, splits.get("val") or None, splits.get("test") or None)


def read_arrays(path: Path) -> dict[str, Images]:
    """Every array of images by name, whether or not it has labels."""
    arrays = {name: array for name, array in _unpack(path).items() if name.endswith("_images")}
    if not arrays:
        raise TwopflError(f"{path} has no train_images, val_images or test_images. Add one.")
    return {name: as_images(f"{path}: {name}", array) for name, array in sorted(arrays.items())}


def image_size(path: Path) -> tuple[int, ...]:
    """Height and width, from the header of its first array of images."""
    try:
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.lower().endswith("_images.npy"))
            with archive.open(name) as file:
                np.lib.format.read_magic(file)
                _, height, width, *_ = np.lib.format.read_array_header_1_0(file)[0]
    except (*_UNREADABLE, StopIteration) as error:
        raise TwopflError(f"Cannot read the images in {path}.") from error
    return height, width


def _unpack(path: Path) -> dict[str, NDArray[Any]]:
    if not path.is_file():
        raise TwopflError(f"There is no file {path}. Give an .npz file or a folder.")
    wanted = {f"{split}_{kind}" for split in _SPLITS for kind in ("images", "labels")} | {"classes"}
    try:
        with zipfile.ZipFile(path) as archive:
            gib = sum(entry.file_size for entry in archive.infolist()) / 2**30
        if gib > MAX_GIB:
            raise TwopflError(
                f"{path} unpacks to {gib:.0f} GiB, over the limit of {MAX_GIB} GiB. "
                "Use fewer or smaller images."
            )
        with np.load(path, allow_pickle=False) as file:
            return {n.lower(): _read(path, file, n) for n in file if n.lower() in wanted}
    except _UNREADABLE as error:
        raise TwopflError(
            f"Cannot read {path} ({error}). Copy it again, or save plain numeric arrays with "
            "numpy.savez."
        ) from error


def _read(path: Path, file: NpzFile, name: str) -> NDArray[Any]:
    """Large arrays of pixels are unpacked once, and mapped, so that processes share them."""
    assert file.zip
    entry = next(one for one in file.zip.infolist() if one.filename.removesuffix(".npy") == name)
    if entry.file_size < _MAPPED_FROM:
        return np.asarray(file[name])
    with cache.cache_folder("npz", path.resolve(), name) as folder:
        stamp = np.array(cache.stamp(path.stat()))
        if (kept := cache.load(folder)) and kept[1]["stamp"] == stamp:
            return kept[0]
        with file.zip.open(entry) as source:
            np.lib.format.read_magic(source)
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(source)
            if is_fortran or dtype != np.uint8:
                return np.asarray(file[name])
            with cache.new_pixel_file(folder) as target:
                shutil.copyfileobj(source, target)
                return cache.save(target, shape, {"stamp": stamp})


def _split(path: Path, arrays: dict[str, NDArray[Any]], split: str) -> Labelled:
    for name in (f"{split}_images", f"{split}_labels"):
        if name not in arrays or arrays[name].size == 0:
            raise TwopflError(f"{path}: {name} is missing or empty. It must hold {_LAYOUT}.")
    images = as_images(f"{path}: {split}_images", arrays[f"{split}_images"])
    labels = _labels(f"{path}: {split}_labels", arrays[f"{split}_labels"])
    if len(images) != len(labels):
        raise TwopflError(
            f"{path}: {split} has {len(images)} images but {len(labels)} labels. "
            "Give each image one label."
        )
    return Labelled(images, labels)


def as_images(where: str, pixels: NDArray[Any]) -> Images:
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
    if labels.dtype.kind not in "biuf" or not np.all(
        (labels >= UNLABELLED) & (labels == labels // 1)
    ):
        raise TwopflError(f"{where} must hold whole numbers: classes from 0 up, and -1 for none.")
    return labels.reshape(-1).astype(np.int64)
