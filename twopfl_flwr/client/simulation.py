"""Simulated sites: each node takes its share of data that this process loads once."""

import threading
from dataclasses import replace
from functools import lru_cache

import numpy as np

from twopfl_flwr.config.schema import Protocol, Settings
from twopfl_flwr.data.images import UNLABELLED, Dataset, Integers
from twopfl_flwr.data.local import Oracle, Site
from twopfl_flwr.data.partition import Share, deal_alike, partition_groups
from twopfl_flwr.data.repeats import with_validation
from twopfl_flwr.data.sources import cached_dataset, cached_sites
from twopfl_flwr.errors import TwopflError

_lock = threading.Lock()


def simulated_site(settings: Settings, index: int, clients: int) -> tuple[Site, Oracle | None]:
    """The site, and apart from it the only holder of its hidden labels."""
    if settings.dataset.source == "sites":
        return _named_site(settings, index, clients), None
    with _lock:
        dataset = cached_dataset(settings.dataset, settings.search)
        protocol, reveal = settings.protocol.but(clients=clients), settings.method.reveal_labels
        return _partitions(dataset, protocol, settings.seed, reveal)[index]


@lru_cache(maxsize=1)
def _partitions(
    dataset: Dataset, protocol: Protocol, seed: int, reveal: bool
) -> list[tuple[Site, Oracle | None]]:
    shares = _shares(dataset, protocol, seed)
    return [_partition(dataset, index, *own, reveal) for index, own in enumerate(shares)]


def _partition(
    dataset: Dataset, index: int, share: Share, tests: Integers, reveal: bool
) -> tuple[Site, Oracle | None]:
    own = dataset.train[np.concatenate([share.labelled, share.unlabelled])]
    known = len(own) if reveal else len(share.labelled)
    shown = own.labels.copy()
    shown[known:] = UNLABELLED

    def oracle(positions: Integers, guesses: Integers) -> int:
        return int((own.labels[positions] == guesses).sum())

    test = dataset.test and dataset.test[tests]
    data = replace(dataset, train=replace(own, labels=shown), val=None, test=test, sample=None)
    site = Site.of(partition_name(index), replace(data, repeats=0))
    return site, None if (own.labels == UNLABELLED).any() else oracle


def partition_name(index: int) -> str:
    return f"client-{index:04}"


def _named_site(settings: Settings, index: int, clients: int) -> Site:
    with _lock:
        members = cached_sites(settings.dataset).members
    if clients != len(members):
        raise TwopflError(
            f"{settings.dataset.root} holds {len(members)} sites, but Flower started {clients} "
            f"nodes. Add: --federation-config 'num-supernodes={len(members)}'"
        )
    name, data = list(members.items())[index]
    return Site.of(name, with_validation(data) if settings.search else data)


def _shares(dataset: Dataset, protocol: Protocol, seed: int) -> list[tuple[Share, Integers]]:
    """Each client's training images, and test images in the same mix of classes."""
    shares = partition_groups(dataset.train, protocol, seed)
    held = (dataset.train.labels[np.concatenate([s.labelled, s.unlabelled])] for s in shares)
    counts = [np.bincount(own[own != UNLABELLED], minlength=len(dataset.classes)) for own in held]
    test_labels = dataset.test.labels if dataset.test else dataset.train.labels[:0]
    return list(zip(shares, deal_alike(test_labels, np.array(counts)), strict=True))
