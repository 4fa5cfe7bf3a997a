"""The public data sets that `dataset=` can name. Each loader imports its own slow library."""

import http.client
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twopfl_flwr.config.schema import DatasetSettings
from twopfl_flwr.data.cache import cache_folder
from twopfl_flwr.data.images import Dataset, Images, Labelled, split_every
from twopfl_flwr.data.npz import read_npz
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.storage import explained

log = logging.getLogger(__name__)
_DIGITS = tuple("0123456789")
_CLOTHES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_IDX_BYTES = 0x800  # An IDX file of bytes starts with this plus its number of dimensions.
_DOWNLOAD_ERRORS = (OSError, RuntimeError, http.client.HTTPException)


def _digits(settings: DatasetSettings) -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.rint(digits.images * 255 / 16).astype(np.uint8)
    train, test = split_every(5, Labelled(Images.of(pixels), digits.target))
    return Dataset(_DIGITS, train, None, test)


def _mnist(settings: DatasetSettings) -> Dataset:
    if dataset := _already_unpacked(settings.path / "MNIST/raw", _DIGITS):
        return dataset
    from torchvision.datasets import MNIST

    return replace(_idx_files(MNIST, settings.path), classes=_DIGITS)


def _fashion_mnist(settings: DatasetSettings) -> Dataset:
    if dataset := _already_unpacked(settings.path / "FashionMNIST/raw", _CLOTHES):
        return dataset
    from torchvision.datasets import FashionMNIST

    return _idx_files(FashionMNIST, settings.path)


def _already_unpacked(raw: Path, classes: tuple[str, ...]) -> Dataset | None:
    """None unless the files are there and sound. Importing torchvision takes seconds."""

    def read(name: str, dimensions: int) -> NDArray[np.uint8]:
        content, start = (
            np.fromfile(raw / f"{name}-idx{dimensions}-ubyte", "u1"),
            4 + 4 * dimensions,
        )
        magic, *shape = content[:start].view(">u4")
        if magic != _IDX_BYTES + dimensions:
            raise ValueError
        return content[start:].reshape(shape)

    parts = []
    for split in ("train", "t10k"):
        try:
            pixels, labels = read(f"{split}-images", 3), read(f"{split}-labels", 1)
            if len(pixels) != len(labels) or labels.max() >= len(classes):
                return None
        except (OSError, ValueError):
            return None
        parts.append(Labelled(Images.of(pixels), labels.astype(np.int64)))
    return Dataset(classes, parts[0], None, parts[1])


def _emnist(settings: DatasetSettings) -> Dataset:
    from torchvision.datasets import EMNIST

    if settings.name not in EMNIST.splits:
        raise TwopflError(
            f"EMNIST has no split {settings.name!r}. "
            f"Set dataset.name to one of: {', '.join(EMNIST.splits)}."
        )
    # EMNIST stores its images transposed, and numbers `letters` from 1.
    first_label = int(settings.name == "letters")
    return _idx_files(
        EMNIST, settings.path, transposed=True, first_label=first_label, split=settings.name
    )


def _idx_files(
    reader: Any, root: Path, transposed: bool = False, first_label: int = 0, **options: Any
) -> Dataset:
    raw = root / reader.__name__ / "raw"
    if "split" in options:
        files = f"the emnist-{options['split']}-* files of {reader.url}"
    else:
        files = f"{', '.join(name for name, _ in reader.resources)} from {reader.mirrors[0]}"
    remedy = f"Put {files}, unpacked, in {raw}."

    class Downloading(reader):  # type: ignore[misc]
        raw_folder = str(raw)

        def download(self) -> None:
            if self._check_exists():
                return
            log.info("Downloading %s to %s", reader.__name__, raw)
            try:
                super().download()
            except _DOWNLOAD_ERRORS as error:
                raise TwopflError(f"Could not download {reader.__name__}. {remedy}") from error

    parts = []
    for train in (True, False):
        try:
            # Of jobs that start together, one downloads, and the others wait for whole files.
            with cache_folder("download", raw):
                part = Downloading(root, train=train, download=True, **options)
            pixels, labels = part.data.numpy(), part.targets.numpy() - first_label
            classes = tuple(part.classes[first_label:])
            if len(pixels) != len(labels) or not 0 <= labels.min() <= labels.max() < len(classes):
                raise ValueError("the labels do not fit the images")
        except (AssertionError, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise TwopflError(f"A file in {raw} is damaged. {remedy}") from error
        parts.append(Labelled(Images.of(pixels.swapaxes(1, 2) if transposed else pixels), labels))
    return Dataset(classes, parts[0], None, parts[1])


def _medmnist(settings: DatasetSettings) -> Dataset:
    from medmnist import INFO

    name = str(settings.name).lower()
    usable = [key for key in INFO if "3d" not in key and "multi-label" not in INFO[key]["task"]]
    if name not in usable:
        fault = "unknown" if name not in INFO else "3D" if "3d" in name else "multi-label"
        raise TwopflError(
            f"The MedMNIST subset {settings.name!r} is {fault}. "
            f"Set dataset.name to a single-label 2D subset: {', '.join(usable)}."
        )
    info = INFO[name]
    suffix = "" if settings.size == 28 else f"_{settings.size}"
    if f"url{suffix}" not in info:
        raise TwopflError(f"MedMNIST has no dataset.size={settings.size}. Use 28, 64, 128 or 224.")

    path = settings.path / f"{name}{suffix}.npz"
    _fetch(info[f"url{suffix}"], path, info[f"MD5{suffix}"])
    dataset = read_npz(path)
    return replace(dataset, classes=tuple(info["label"][value] for value in dataset.classes))


def _cifar10(settings: DatasetSettings) -> Dataset:
    from torchvision.datasets import CIFAR10

    return _cifar(CIFAR10, settings.path)


def _cifar100(settings: DatasetSettings) -> Dataset:
    from torchvision.datasets import CIFAR100

    return _cifar(CIFAR100, settings.path)


def _cifar(reader: Any, root: Path) -> Dataset:
    """The files are pickles. torchvision loads each only if it has the published MD5."""
    from torchvision.datasets.utils import extract_archive

    folder, archive = root / reader.base_folder, root / reader.filename
    with cache_folder("download", folder):
        if not folder.exists():
            _fetch(reader.url, archive, reader.tgz_md5)
            # Unpacked elsewhere first, so that an interruption leaves no incomplete folder.
            with explained(folder), TemporaryDirectory(dir=root) as unpacked:
                extract_archive(archive, unpacked)
                Path(unpacked, folder.name).replace(folder)
    try:
        parts = [reader(root, train=train) for train in (True, False)]
    except (OSError, RuntimeError) as error:
        raise TwopflError(
            f"A file in {folder} is missing, damaged or not the published one. Remove that folder, "
            f"and it will be unpacked again from {archive.name}."
        ) from error
    train, test = (Labelled(Images.of(p.data), np.array(p.targets, np.int64)) for p in parts)
    return Dataset(tuple(parts[0].classes), train, None, test)


def _svhn(settings: DatasetSettings) -> Dataset:
    from torchvision.datasets import SVHN

    def read(split: str) -> Labelled:
        url, name, md5 = SVHN.split_list[split]
        _fetch(url, settings.path / name, md5)
        part = SVHN(settings.path, split)
        return Labelled(Images.of(part.data.transpose(0, 2, 3, 1)), part.labels)

    return Dataset(_DIGITS, read("train"), None, read("test"))


def _fetch(url: str, path: Path, md5: str) -> None:
    """Download a missing file, or verify one that is there. The libraries would overwrite it."""
    from torchvision.datasets.utils import check_integrity, download_url

    remedy = f"Put {path.name} from {url} in {path.parent}."
    if path.exists():
        if not check_integrity(path, md5):
            raise TwopflError(
                f"{path} is damaged, or is not the published file. {remedy} "
                "For data of your own, use dataset=files."
            )
        return
    with cache_folder("download", path):
        if path.exists():  # Another job fetched it while this one waited.
            return
        log.info("Downloading %s to %s", path.name, path.parent)
        partial = path.with_suffix(".part")
        try:
            download_url(url, path.parent, partial.name, md5)
        except _DOWNLOAD_ERRORS as error:
            raise TwopflError(f"Could not download {path.name}. {remedy}") from error
        partial.replace(path)


LOADERS: dict[str, Callable[[DatasetSettings], Dataset]] = {
    "digits": _digits,
    "mnist": _mnist,
    "fashion-mnist": _fashion_mnist,
    "emnist": _emnist,
    "medmnist": _medmnist,
    "cifar10": _cifar10,
    "cifar100": _cifar100,
    "svhn": _svhn,
}
