"""Simulated sites: each node takes its share of a data set that this process loads once."""

import threading
from functools import lru_cache

import numpy as np

from twopfl_flwr.client.site import Marker, Site
from twopfl_flwr.config.schema import Protocol, Settings
from twopfl_flwr.data.images import Dataset, Integers
from twopfl_flwr.data.partition import Share, partition
from twopfl_flwr.data.sources import cached_dataset

_lock = threading.Lock()


def simulated_site(settings: Settings, index: int, clients: int) -> tuple[Site, Marker]:
    """The site, and apart from it the only holder of its hidden labels."""
    protocol = settings.protocol.but(clients=clients)
    with _lock:
        dataset = cached_dataset(settings.dataset, settings.search)
        share = _shares(dataset, protocol, settings.seed)[index]
    own = dataset.train[np.concatenate([share.labelled, share.unlabelled])]
    known = len(own) if settings.method.reveal_labels else len(share.labelled)
    hidden = own.labels[known:]

    def mark(positions: Integers, guesses: Integers) -> int:
        return int((hidden[positions] == guesses).sum())

    site = Site(f"client-{index:04}", len(dataset.classes), own.images, own.labels[:known].copy())
    return site, mark


@lru_cache(maxsize=1)
def _shares(dataset: Dataset, protocol: Protocol, seed: int) -> list[Share]:
    return partition(dataset.train.labels, protocol, seed)
