"""Answers the server's messages."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from flwr.app import Context, RecordDict

from twopfl_flwr.client.simulation import simulated_site
from twopfl_flwr.client.site import Marker, Site
from twopfl_flwr.client.work import perform
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.learning import devices
from twopfl_flwr.learning.models import Blueprint
from twopfl_flwr.learning.pool import TrainerPool
from twopfl_flwr.messages import Profile, Request, Task, to_record, weights_in

_lock = threading.Lock()


@lru_cache(maxsize=1)
def _cached_pool(*arguments: Any) -> TrainerPool:
    # The old pool goes first: its graphs, when freed, take their streams' workspaces with them.
    _cached_pool.cache_clear()
    if torch.cuda.is_initialized():
        gc.collect()
    return TrainerPool(*arguments)


def describe(content: RecordDict, context: Context) -> RecordDict:
    settings = Request.unpack(content).settings
    with _equipped(settings, context) as (site, _, _):
        return Profile(
            name=site.name,
            federation_size=int(context.node_config["num-partitions"]),
            labels_by_class=np.bincount(site.labels, minlength=site.classes).tolist(),
            held_out=len(site.held_out(settings.recipe.hold_out)),
            unlabelled=len(site.unlabelled),
            device=devices.describe(devices.select_devices(settings.device)),
        ).pack()


def work(content: RecordDict, context: Context) -> RecordDict:
    task = Task.unpack(content)
    with _equipped(task.settings, context) as (site, mark, pool), pool.lend() as trainer:
        report, weights = perform(task, weights_in(content), site, mark, trainer)
    return report.pack(None if weights is None else to_record(weights))


@contextmanager
def _equipped(settings: Settings, context: Context) -> Iterator[tuple[Site, Marker, TrainerPool]]:
    """The node's data and trainers. Both are kept for the next message, but need not be."""
    node = context.node_config
    devices.prepare_thread(settings.threads)
    site, mark = simulated_site(settings, int(node["partition-id"]), int(node["num-partitions"]))
    with devices.explained_memory_errors():
        with _lock:
            pool = _cached_pool(
                Blueprint(settings.model.name, site.images.shape, site.classes),
                settings.recipe.optimiser,
                settings.recipe.batch_size,
                devices.select_devices(settings.device),
                int(node.get("workers", 1)),
            )
        yield site, mark, pool
