"""Loads what `dataset=` names, once for the server and all the clients in a process."""

import logging
from dataclasses import replace
from functools import lru_cache

from twopfl_flwr.config.schema import DatasetSettings
from twopfl_flwr.data import public
from twopfl_flwr.data.classes import check_count, renumber
from twopfl_flwr.data.files import read_all
from twopfl_flwr.data.images import UNLABELLED, Dataset, split_every
from twopfl_flwr.data.sites import Sites, check_trainable, read_sites
from twopfl_flwr.errors import TwopflError

log = logging.getLogger(__name__)


def load_dataset(settings: DatasetSettings, search: bool) -> Dataset:
    """Read the data afresh."""
    forget_data()
    return server_data(settings, search)


def forget_data() -> None:
    cached_dataset.cache_clear()
    cached_sites.cache_clear()


def server_data(settings: DatasetSettings, search: bool) -> Dataset:
    """All of it or, under dataset=sites, the part that is no site's."""
    if settings.source == "sites":
        return cached_sites(settings).server
    return cached_dataset(settings, search)


@lru_cache(maxsize=1)
def cached_dataset(settings: DatasetSettings, search: bool) -> Dataset:
    dataset = (_files if settings.source == "files" else public.LOADERS[settings.source])(settings)
    return with_validation(dataset) if search else dataset


@lru_cache(maxsize=1)
def cached_sites(settings: DatasetSettings) -> Sites:
    return read_sites(settings)


def with_validation(dataset: Dataset) -> Dataset:
    if dataset.val:
        return dataset
    train, val = split_every(10, dataset.train)
    return replace(dataset, train=train, val=val or None)


def _files(settings: DatasetSettings) -> Dataset:
    path = settings.path
    (dataset,) = read_all([path], settings.size)
    dataset = renumber(dataset, settings.classes or dataset.classes, path)
    check_count(dataset.classes, path)
    check_trainable(dataset, path)
    if (dataset.train.labels == UNLABELLED).all():
        raise TwopflError(f"No training image in {path} has a label. Label some of each class.")
    if dataset.test is None:
        train, test = split_every(5, dataset.train)
        if not len(test):
            raise TwopflError(
                f"{path} has no test set, and too few labels to set a fifth aside. "
                "Label at least five images, or groups, of a class."
            )
        log.info("%s has no test set, so %d labelled images are set aside as one", path, len(test))
        dataset = replace(dataset, train=train, test=test)
    return dataset.with_channels(settings.channels or dataset.train.images.shape[2])
