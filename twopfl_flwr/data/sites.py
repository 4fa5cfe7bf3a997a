"""dataset=sites: a federation's data, as a folder for each site."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from twopfl_flwr.config.schema import MAX_CLIENTS, DatasetSettings
from twopfl_flwr.data import decode, sheets
from twopfl_flwr.data.catalogue import SPLITS
from twopfl_flwr.data.classes import check_count, renumber
from twopfl_flwr.data.files import read_all
from twopfl_flwr.data.images import UNLABELLED, Dataset, Images, Labelled
from twopfl_flwr.data.walk import is_litter
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.host import user_path
from twopfl_flwr.names import distinct, identity


@dataclass(frozen=True)
class Sites:
    server: Dataset  # It has no training images, and may have no others.
    members: dict[str, Dataset]


def site_paths(settings: DatasetSettings) -> dict[str, Path]:
    """In order of name. A folder called test is the server's."""
    test = user_path(settings.test).resolve() if settings.test else None
    paths = {
        name: path
        for name, path in _entries(settings).items()
        if SPLITS.get(name.casefold()) != "test" and path.resolve() != test
    }
    if splits := [name for name in paths if name.casefold() in SPLITS]:
        raise TwopflError(
            f"{settings.path} holds {splits[0]}/, so it looks like one site's data. "
            "Use dataset=files, or give the folder above it."
        )
    if not 1 <= len(paths) <= MAX_CLIENTS:
        raise TwopflError(
            f"{settings.path} holds {len(paths)} sites. Give it a subfolder or an .npz file for "
            f"each of 1 to {MAX_CLIENTS:,} sites."
        )
    return paths


def read_sites(settings: DatasetSettings) -> Sites:
    paths, test = site_paths(settings), _test_path(settings)
    sources = [*paths.values(), *([test] if test else [])]
    found = read_all(sources, settings.size)
    classes = settings.classes or _shared_classes(dict(zip(sources, found, strict=True)))
    check_count(classes, settings.path)
    channels = settings.channels or max(dataset.train.images.shape[2] for dataset in found)
    found = [
        renumber(dataset, classes, path).with_channels(channels)
        for path, dataset in zip(sources, found, strict=True)
    ]
    server = (
        _as_test_set(found.pop(), test) if test else _empty(classes, found[0].train.images.shape)
    )
    for path, dataset in zip(paths.values(), found, strict=True):
        check_trainable(dataset, path)
    return Sites(server, dict(zip(paths, found, strict=True)))


def read_server(settings: DatasetSettings) -> Dataset:
    """In a deployment, all that the server knows is what the coordinator declares."""
    classes, side = settings.declared()
    if not settings.test:
        return _empty(classes, (side, side, 1))
    path = user_path(settings.test)
    return _as_test_set(renumber(read_all([path], side)[0], classes, path), path)


def check_trainable(dataset: Dataset, path: Path) -> None:
    if not len(dataset.train):
        raise TwopflError(f"{path} has no training images. Put some outside val and test.")


def _entries(settings: DatasetSettings) -> dict[str, Path]:
    if not settings.root or not settings.path.is_dir():
        fault = f"There is no folder {settings.root}" if settings.root else "The sites need a path"
        raise TwopflError(f"{fault}. Set dataset.root to a folder with a subfolder a site.")
    for path in settings.path.iterdir():
        if (
            not is_litter(path.name)
            and path.suffix[1:].lower() in sheets.SUFFIXES | decode.SUFFIXES
        ):
            raise TwopflError(f"{path} belongs to no site. Move it into a site's folder, or away.")
    found = [
        (path.name if path.is_dir() else path.stem, path)
        for path in settings.path.iterdir()
        if not is_litter(path.name) and (path.is_dir() or path.suffix.lower() == ".npz")
    ]
    if doubled := [name for name, count in Counter(name for name, _ in found).items() if count > 1]:
        raise TwopflError(f"{settings.path} has two sites called {doubled[0]}. Rename one.")
    return dict(sorted(found))


def _test_path(settings: DatasetSettings) -> Path | None:
    if settings.test:
        return user_path(settings.test)
    entries = _entries(settings).items()
    return next((path for name, path in entries if SPLITS.get(name.casefold()) == "test"), None)


def _shared_classes(datasets: dict[Path, Dataset]) -> tuple[str, ...]:
    """Subfolders of patients, or names in another language, must not pass for new classes."""
    holders = Counter(identity(name) for dataset in datasets.values() for name in dataset.classes)
    labelled = {path: dataset.classes for path, dataset in datasets.items() if dataset.classes}
    for path, names in labelled.items():
        own = [name for name in names if holders[identity(name)] == 1]
        if len(labelled) > 1 and len(own) == len(names):
            raise TwopflError(
                f"{path} shares no class with the other sites; it has {listing(map(repr, own))}. "
                "Rename them, move unlabelled images into a folder unlabelled/, or list every "
                "class in dataset.classes."
            )
    return distinct(name for names in labelled.values() for name in names)


def _as_test_set(dataset: Dataset, path: Path) -> Dataset:
    test = dataset.test or dataset.train[np.flatnonzero(dataset.train.labels != UNLABELLED)]
    if not len(test):
        raise TwopflError(f"The test set {path} has no labels. Label it, or leave it out.")
    return replace(dataset, train=dataset.train[:0], test=test)


def _empty(classes: tuple[str, ...], shape: tuple[int, int, int]) -> Dataset:
    nothing = Labelled(Images.of(np.empty((0, *shape), np.uint8)), np.empty(0, np.int64))
    return Dataset(classes, nothing, None, None)
