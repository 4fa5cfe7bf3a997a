"""Answers the server's messages."""

import gc
import logging
import threading
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import RecordDict

from twopfl_flwr.client.artifacts import keep_advice, keep_model
from twopfl_flwr.client.deployed import benchmark_site, own_site
from twopfl_flwr.client.node import Node
from twopfl_flwr.client.simulation import simulated_site
from twopfl_flwr.client.site import Marker, Site
from twopfl_flwr.client.work import perform
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.data import holdout
from twopfl_flwr.data.classes import UnknownClasses
from twopfl_flwr.errors import DataChanged, TwopflError, explained_memory_errors
from twopfl_flwr.learning import devices
from twopfl_flwr.learning.frozen import as_trained
from twopfl_flwr.learning.models import ModelSpec
from twopfl_flwr.learning.network import Network
from twopfl_flwr.learning.pool import TrainerPool
from twopfl_flwr.messages import OtherClasses, Profile, Request, Task, to_record, weights_in

log = logging.getLogger(__name__)
_lock = threading.Lock()


@dataclass(frozen=True)
class _Equipment:
    site: Site
    mark: Marker | None
    pool: TrainerPool
    device: str
    spec: ModelSpec


def describe(content: RecordDict, node: Node) -> RecordDict:
    settings = Request.unpack(content).settings
    try:
        equipment = _equip(settings, node)
    except UnknownClasses as error:
        if not node.deployed:
            raise
        log.error("%s", error)
        return OtherClasses(count=error.count).pack()
    site, share = equipment.site, settings.recipe.hold_out
    held_out, passed_over = holdout.held_out(site.data.train, share)
    profile = Profile(
        name=node.name or site.name,
        labels_by_class=np.bincount(site.labels, minlength=site.classes).tolist(),
        held_out=len(held_out),
        unlabelled=len(site.unlabelled),
        scored_on=len(holdout.exam(site.data, share)),
        validated_on=len(site.data.val or ()),
        channels=3 if equipment.spec.shape[2] == 3 else 1,
        repeats=site.data.repeats + passed_over,
        fingerprint=site.data.fingerprint,
        scale=site.data.own_scale,
    )
    if node.partition and not node.deployed:
        profile = profile.but(federation_size=node.partition[1], device=equipment.device)
    return profile.pack()


def work(content: RecordDict, node: Node) -> RecordDict:
    task = Task.unpack(content)
    equipment = _equip(task.settings, node)
    site = equipment.site
    if task.fingerprint not in (None, site.data.fingerprint):
        raise DataChanged(node.name or site.name)
    with explained_memory_errors(), equipment.pool.lend() as trainer:
        if task.keep_as:
            trainer.network.load(weights_in(content))
            _keep(task.settings, task.keep_as, node, site, trainer.network)
            return RecordDict()
        report, weights = perform(task, weights_in(content), site, equipment.mark, trainer)
    if node.deployed:
        if report.update:
            log.info("Trained in round %d", task.round)
        report = report.but(seconds={})
    return report.pack(None if weights is None else to_record(weights))


def _keep(settings: Settings, run: str, node: Node, site: Site, network: Network) -> None:
    if node.deployed:
        folder = node.results / run
        keep_model(folder, network, site, settings)
        log.info("The final model is in %s", folder)
    else:
        folder = Path(str(settings.out), "sites", site.name)
    if settings.dataset.source == "sites":
        keep_advice(folder, network, site, settings)


def _equip(settings: Settings, node: Node) -> _Equipment:
    """The node's data and trainers. Both are kept for the next message, but need not be."""
    devices.prepare_thread(node.threads or settings.threads)
    site, mark = _site(settings, node)
    chosen = devices.select_devices(node.device or settings.device)
    with explained_memory_errors(), _lock:
        spec, data = as_trained(settings.model, site.data, chosen[0])
        pool = _cached_pool(
            spec,
            settings.recipe.optimiser,
            settings.recipe.batch_size,
            chosen,
            node.workers,
        )
    return _Equipment(Site(site.name, data), mark, pool, devices.describe(chosen), spec)


def _site(settings: Settings, node: Node) -> tuple[Site, Marker | None]:
    if node.partition and not node.deployed:
        return simulated_site(settings, *node.partition)
    if not node.data or not node.name:
        raise TwopflError("This node has no name or no data. Start it with `twopfl deploy site`.")
    if node.partition:
        return benchmark_site(node.data, *node.partition, settings), None
    return own_site(node.name, node.data, settings), None


@lru_cache(maxsize=1)
def _cached_pool(*arguments: Any) -> TrainerPool:
    # The old pool goes first: its graphs, when freed, take their streams' workspaces with them.
    _cached_pool.cache_clear()
    if torch.cuda.is_initialized():
        gc.collect()
    return TrainerPool(*arguments)
