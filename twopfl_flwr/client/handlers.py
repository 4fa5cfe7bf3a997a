"""Answers the server's messages."""

import gc
import logging
import shutil
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import RecordDict
from numpy.typing import ArrayLike

from twopfl_flwr.adaptation import site as adaptation
from twopfl_flwr.adaptation.site import Look
from twopfl_flwr.client import assessment, outlet, private
from twopfl_flwr.client.artifacts import keep_advice, keep_model
from twopfl_flwr.client.deployed import benchmark_site, own_site
from twopfl_flwr.client.memory import Memory
from twopfl_flwr.client.node import Node
from twopfl_flwr.client.profile import counts, public_profile, under
from twopfl_flwr.client.simulation import simulated_site
from twopfl_flwr.client.work import perform
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.data.classes import UnknownClasses
from twopfl_flwr.data.local import Oracle, Site
from twopfl_flwr.errors import DataChanged, TwopflError, explained_memory_errors
from twopfl_flwr.layout import MEMORY, SITES
from twopfl_flwr.learning import backbone_files, devices
from twopfl_flwr.learning.model_file import Usage
from twopfl_flwr.learning.network import Network, fingerprint, halved
from twopfl_flwr.learning.pool import TrainerPool
from twopfl_flwr.messages import (
    FAMILIARITY,
    Assessment,
    Delivery,
    OtherClasses,
    Question,
    Request,
    Survey,
    Task,
    Weights,
    check_weights,
    reference_in,
    weights_in,
)
from twopfl_flwr.methods.client import Client
from twopfl_flwr.privacy.policy import Refusal
from twopfl_flwr.privacy.secagg.messages import Advertise, Share, Unmask
from twopfl_flwr.statistics import Statistics

log = logging.getLogger(__name__)
_lock = threading.Lock()
Measured = tuple[Mapping[str, ArrayLike], Weights | None]


@dataclass(frozen=True)
class _Equipment:
    site: Site
    pool: TrainerPool
    look: Look


def describe(content: RecordDict, node: Node) -> RecordDict:
    settings = Request.unpack(content).settings
    outlet.admit(settings, node)
    try:
        site, _ = _site(settings, node)
    except UnknownClasses as error:
        if not node.deployed or settings.is_private:
            raise
        log.error("%s", error)
        return OtherClasses(count=error.count).pack()
    chosen, sha256 = _devices(settings, node), settings.model.sha256
    profile = public_profile(site, settings, node.policy).but(
        name=node.name or site.name,
        lacks_backbone=bool(sha256 and not backbone_files.is_kept(sha256)),
    )
    if not settings.model.frozen:  # That would take its features, which come after the survey.
        with _equip(settings, content, node, site).pool.lend() as trainer:
            profile = profile.but(frozen=fingerprint(trainer.network.frozen_as_built))
    if node.partition and not node.deployed:
        profile = profile.but(federation_size=node.partition[1], device=devices.describe(chosen))
    for rule in profile.withholds:
        log.info("This site withholds scores, by its rule %s", rule)
    return profile.pack()


def advertise(content: RecordDict, node: Node) -> RecordDict:
    request = Advertise.unpack(content)
    outlet.admit(request.settings, node, request.run)
    return outlet.participant(request.settings, node).advertise(request).pack()


def share(content: RecordDict, node: Node) -> RecordDict:
    request = Share.unpack(content)
    return outlet.participant(request.settings, node).share(request).pack()


def unmask(content: RecordDict, node: Node) -> RecordDict:
    request = Unmask.unpack(content)
    return outlet.participant(request.settings, node).unmask(request).pack()


def survey(content: RecordDict, node: Node) -> RecordDict:
    return _answer(Survey.unpack(content), content, node, _survey)


def work(content: RecordDict, node: Node) -> RecordDict:
    return _answer(Task.unpack(content), content, node, _work)


def assess(content: RecordDict, node: Node) -> RecordDict:
    return _answer(Assessment.unpack(content), content, node, _assess)


def _answer[Q: Question](
    question: Q,
    content: RecordDict,
    node: Node,
    measure: Callable[[Q, RecordDict, Node, Site, Oracle | None], Measured],
) -> RecordDict:
    settings = question.settings
    outlet.admit(settings, node, question.run)
    site, oracle = _site(settings, node, question.fingerprint)
    _receive_backbone(settings, content)
    with explained_memory_errors():
        if not settings.is_private:
            return outlet.reply(
                question, content, node, *measure(question, content, node, site, oracle)
            )
        sums = partial(_private_sums, question, content, node, site)
        noisy = outlet.noised(question, node, site.data.fingerprint, sums)
    return outlet.reply(question, content, node, noisy)


def _survey(
    request: Survey, content: RecordDict, node: Node, site: Site, _: Oracle | None
) -> Measured:
    settings, device = request.settings, _devices(request.settings, node)[0]
    if request.subject == "counts":
        sums = counts(site, settings)
    else:
        sums = adaptation.survey(settings, request.subject, site, reference_in(content), device)
    return {name: sums[name] for name in request.statistics}, None


def _work(
    task: Task, content: RecordDict, node: Node, raw: Site, oracle: Oracle | None
) -> Measured:
    equipment, trained = _equip(task.settings, content, node, raw), None
    site = equipment.site
    memory = Memory(_memory_folder(task.settings, task.run, node, site), task.round.number)
    with equipment.pool.lend(in_turn=True) as trainer:
        network = trainer.network
        weights = _load(network, content)
        client = Client(task, site, trainer, weights, memory.load(), oracle)
        values = perform(task, site, equipment.look, client)
        if client.statistics.get("weight"):
            trained = _trained_weights(network, network.masks.split(weights)[1])
            if task.masked:  # The server cannot check them under a mask.
                check_weights(trained, network.masks.variances[~network.masks.frozen])
            if task.settings.sends_float16:
                trained = halved(trained)
    memory.save(client.memory)
    if node.deployed:
        values.pop("seconds", None)  # They would tell of the site's hardware and load.
        if trained is not None:
            log.info("Trained in round %d", task.round.number)
    return values, trained


def _assess(
    request: Assessment, content: RecordDict, node: Node, raw: Site, _: Oracle | None
) -> Measured:
    settings, reference = request.settings, reference_in(content)
    equipment, values = _equip(settings, content, node, raw), dict[str, ArrayLike]()
    with equipment.pool.lend() as trainer:
        _load(trainer.network, content)
        if "likeness" in request.statistics:
            values["likeness"] = adaptation.judge(settings, raw, reference, trainer.network.device)
        baseline = weights_in(content, "baseline") if "baseline" in content else None
        values |= assessment.perform(
            request, equipment.site, equipment.look, trainer, reference, baseline
        )
    return values, None


def _private_sums(question: Question, content: RecordDict, node: Node, site: Site) -> Statistics:
    if not node.policy.share_scores and isinstance(question, Assessment):
        raise Refusal("share_scores")
    settings = question.settings
    equipment = _equip(settings, content, node, site)
    with equipment.pool.lend() as trainer:
        if "weights" in content:
            _load(trainer.network, content)
        data, share = equipment.site.data, settings.recipe.hold_out
        return private.measure(question.statistics, data, share, trainer.network)


def _load(network: Network, content: RecordDict) -> Weights:
    """Returns all the weights. A round's message has the frozen ones apart, or not at all."""
    weights = weights_in(content)
    if len(weights) < len(network.flat):
        frozen = weights_in(content, "frozen") if "frozen" in content else network.frozen_as_built
        weights = network.masks.join(weights, frozen)
    network.load(weights)
    return weights


def keep(content: RecordDict, node: Node) -> RecordDict:
    delivery = Delivery.unpack(content)
    settings = delivery.settings
    equipment = _equip(settings, content, node, _site(settings, node)[0])
    site, folder = equipment.site, Path(str(settings.out), SITES, equipment.site.name)
    with explained_memory_errors(), equipment.pool.lend() as trainer:
        trainer.network.load(weights_in(content))
        own = equipment.look.stored(trainer.network.model)
        if node.deployed:
            folder = node.results / delivery.run
        usage = Usage(delivery.decision, reference_in(content).get(FAMILIARITY))
        if node.deployed or own:
            keep_model(folder, trainer.network, site, settings, own, usage, delivery.card)
        if own:
            log.info("%s looks unlike the labelled images, so predict with --site there", site.name)
        if node.deployed:
            shutil.rmtree(_memory_folder(settings, delivery.run, node, site), ignore_errors=True)
            log.info("The final model is in %s", folder)
        if settings.dataset.source == "sites":
            keep_advice(folder, trainer.network, site, settings, usage, equipment.look)
    return RecordDict()


def _trained_weights(network: Network, frozen: Weights) -> Weights:
    trained, frozen_now = network.masks.split(network.weights())
    if not np.array_equal(frozen, frozen_now, equal_nan=True):
        raise TwopflError(
            "The model changes a frozen parameter in some steps of training, which would be lost. "
            "Register that tensor as a buffer."
        )
    return trained


def _memory_folder(settings: Settings, run: str, node: Node, site: Site) -> Path:
    if node.deployed:
        return node.results / MEMORY / run / site.name
    return Path(str(settings.out), MEMORY, run, site.name)


def _equip(settings: Settings, content: RecordDict, node: Node, site: Site) -> _Equipment:
    """The node's data and trainers. Both are kept for the next message, but need not be."""
    chosen, recipe = _devices(settings, node), settings.recipe
    _receive_backbone(settings, content)
    # One at a time, as other work on the GPU would spoil the capture of the trainers' graphs.
    with explained_memory_errors(), _lock:
        spec, site, look = adaptation.adapted(settings, site, reference_in(content), chosen[0])
        pool = _cached_pool(spec, recipe.optimiser, recipe.batch_size, chosen, node.workers)
    return _Equipment(site, pool, look)


def _devices(settings: Settings, node: Node) -> tuple[torch.device, ...]:
    devices.prepare_thread(node.threads or settings.threads)
    return devices.select_devices(node.device or settings.device)


def _receive_backbone(settings: Settings, content: RecordDict) -> None:
    if "backbone" in content and settings.model.sha256:
        backbone_files.keep(weights_in(content, "backbone").tobytes(), settings.model.sha256)


def _site(
    settings: Settings, node: Node, fingerprint: int | None = None
) -> tuple[Site, Oracle | None]:
    site, oracle = _read_site(settings, node)
    if fingerprint not in (None, site.data.fingerprint):
        raise DataChanged(node.name or site.name)
    return under(node.policy, site, settings), oracle


def _read_site(settings: Settings, node: Node) -> tuple[Site, Oracle | None]:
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
