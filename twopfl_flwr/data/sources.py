"""Loads what `dataset=` names, once for the server and all the clients in a process."""

from dataclasses import replace
from functools import lru_cache

from twopfl_flwr.config.schema import DatasetSettings
from twopfl_flwr.data import public, repeats, sites
from twopfl_flwr.data.files import Source, median_side, open_source
from twopfl_flwr.data.findings import Findings
from twopfl_flwr.data.holdout import NO_PATIENTS
from twopfl_flwr.data.images import Dataset, split_every
from twopfl_flwr.errors import TwopflError


def forget_data() -> None:
    cached_dataset.cache_clear()
    cached_sites.cache_clear()


def server_data(settings: DatasetSettings, search: bool) -> Dataset:
    """The whole data set or, under dataset=sites, only the server's part."""
    if settings.source == "sites":
        return cached_sites(settings).server
    return cached_dataset(settings, search)


def typical_side(settings: DatasetSettings) -> int | None:
    """Of a user's images, from a sample. None if they cannot be read, which loading explains."""
    try:
        paths = (
            sites.site_paths(settings).values() if settings.source == "sites" else [settings.path]
        )
        return median_side(list(paths))
    except TwopflError:
        return None


def fingerprint(settings: DatasetSettings, search: bool) -> str:
    """The fingerprint of a simulation's data, as result.json records it."""
    members = cached_sites(settings).members if settings.source == "sites" else {}
    by_site = {name: data.fingerprint for name, data in members.items()}
    return repeats.joint_fingerprint(server_data(settings, search), by_site)


@lru_cache(maxsize=1)
def cached_dataset(settings: DatasetSettings, search: bool) -> Dataset:
    if settings.source == "files":
        source = open_source(settings.path)
        dataset = sites.read_site(settings.path, settings, Findings(), source)
        dataset = for_simulation(dataset, source, settings)
    else:
        dataset = repeats.prepared(public.LOADERS[settings.source](settings), settings.format_1)
    return repeats.with_validation(dataset) if search else dataset


@lru_cache(maxsize=1)
def cached_sites(settings: DatasetSettings) -> sites.Sites:
    return sites.read_sites(settings, Findings())


def for_simulation(dataset: Dataset, source: Source, settings: DatasetSettings) -> Dataset:
    """dataset=files needs more of a folder than a site does: two classes, and a test set."""
    path = settings.path
    sites.check_learnable([dataset], [source], path)
    if dataset.test is None:
        train, test = split_every(5, dataset.train)
        if not len(test):
            raise TwopflError(
                f"{path} has no test set, and too few labels to set a fifth aside. Label at least "
                f"five images of a class, from two patients or more. {NO_PATIENTS}"
            )
        dataset = repeats.without_repeats(replace(dataset, train=train, test=test))
    # An array is partitioned in row order, as a public data set is.
    return dataset if dataset.folder else replace(dataset, train=replace(dataset.train, keys=None))
