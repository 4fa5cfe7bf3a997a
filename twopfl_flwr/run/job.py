"""One job from start to finish, on whichever Grid it is given."""

import logging
import time
from contextlib import ExitStack

import torch
from flwr.serverapp import Grid

from twopfl_flwr.client.artifacts import keep_advice
from twopfl_flwr.client.site import Site
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.console import show_log
from twopfl_flwr.data.holdout import check_scorable
from twopfl_flwr.data.images import Dataset
from twopfl_flwr.data.scales import common_scale
from twopfl_flwr.data.sites import read_server
from twopfl_flwr.data.sources import server_data
from twopfl_flwr.errors import DataChanged, DataProblems, TwopflError, explained_memory_errors
from twopfl_flwr.host import cores
from twopfl_flwr.layout import CHECKPOINT, MODEL, RESULT
from twopfl_flwr.learning import devices
from twopfl_flwr.learning.frozen import as_trained
from twopfl_flwr.learning.network import Network, initial_weights
from twopfl_flwr.messages import Task, Weights, from_record, to_record
from twopfl_flwr.outcomes import RunResult, read_result
from twopfl_flwr.run import board, checkpoint, display
from twopfl_flwr.run.checkpoint import Checkpoint
from twopfl_flwr.run.folder import RunFolder, new_name, resume_hint
from twopfl_flwr.run.recorder import Recorder
from twopfl_flwr.run.restore import restore_model
from twopfl_flwr.strategy.census import Census
from twopfl_flwr.strategy.delivery import deliver
from twopfl_flwr.strategy.deployed_roll import DeployedRoll, Register
from twopfl_flwr.strategy.records import Progress
from twopfl_flwr.strategy.roll import Roll
from twopfl_flwr.strategy.roster import fit_to_nodes, introduce
from twopfl_flwr.strategy.steering import Course
from twopfl_flwr.strategy.twopfl import TwoPFL

log = logging.getLogger(__name__)


def run_job(grid: Grid, settings: Settings, register: Register = dict) -> None:
    show_log()
    folder = RunFolder(settings)
    try:
        with explained_memory_errors():
            _run(grid, settings, folder, register)
    except (TwopflError, KeyboardInterrupt):
        if folder.is_claimed:
            log.info("%s", resume_hint(settings))
        raise
    finally:
        folder.release()


def _run(grid: Grid, settings: Settings, folder: RunFolder, register: Register) -> None:
    started, deployed = time.perf_counter(), settings.engine == "deployment"
    devices.prepare_thread(settings.threads)
    device = devices.select_devices(settings.device)[0]
    state = weights = None
    if folder.has_checkpoint:
        folder.claim(settings)
        restore_model(folder.path)
        state, weights = checkpoint.read(folder.path / CHECKPOINT)
    is_finished = state is not None and (folder.path / RESULT).exists()
    agreed = _as_agreed(settings, state)
    dataset = _load(agreed)
    # A deployment may stop while it waits for its sites, and must then be there to resume.
    if deployed:
        folder.claim(settings)

    known = state.sites if state else {}
    roll = (
        DeployedRoll(grid, agreed, known, len(dataset.classes), register, is_finished)
        if deployed
        else Roll(grid, agreed, known)
    )
    roll.gather()
    if not deployed:
        settings = fit_to_nodes(settings, len(roll.present))
    if state and not (deployed and is_finished):
        _check_unchanged(state, dataset, roll, deployed)
    if state and weights is not None and is_finished:
        kept = _deliver(grid, roll, _as_agreed(settings, state), state, weights)
        result = read_result(folder.path)
        result = result.but(missing=[name for name in result.missing if name not in kept])
        folder.write(RESULT, result.serialise())
    else:
        introduce(roll.present, settings, dataset.classes)
        _check_roll(roll, dataset, device)
        folder.claim(settings)
        log.info("Run folder: %s", folder.path)
        state = state or _first_state(settings, dataset, roll)
        settings = _as_agreed(settings, state)
        if deployed and dataset.scale:
            dataset = _load(settings)  # On the scale that the sites have now agreed.
        result = _train(grid, settings, folder, roll, state, weights, dataset, started)
    display.show_result(result, by_site=deployed or settings.dataset.source == "sites")
    if settings.report:
        from twopfl_flwr.report.write import write_report

        write_report(folder.path)
    log.info("Saved in %s", folder.path)


def _train(
    grid: Grid,
    settings: Settings,
    folder: RunFolder,
    roll: Roll,
    state: Checkpoint,
    weights: Weights | None,
    dataset: Dataset,
    started: float,
) -> RunResult:
    if state.rounds:
        log.info("Resuming after round %d", state.rounds)
    folder.keep_rounds(max(state.rounds - 1, 0))
    device = devices.select_devices(settings.device)[0]
    with ExitStack() as stack:
        spec, dataset = as_trained(settings.model, dataset.with_channels(state.shape[2]), device)
        shows = [stack.enter_context(display.progress(sum(settings.rounds)))]
        if settings.tensorboard:
            shows.append(stack.enter_context(board.curves(folder.path, state.rounds)))
        network = Network(spec, device)
        # Through the network, which completes a format 1 checkpoint of a custom model.
        network.load(initial_weights(spec, settings.seed) if weights is None else weights)
        arrays = to_record(network.weights())
        recorder = Recorder(folder, state, dataset, network, shows, started)
        strategy = TwoPFL(settings, roll, state.progress, recorder, network.masks())
        weights = from_record(strategy.start(grid, arrays).arrays)
        if fault := recorder.collapse(settings):
            # The checkpoint keeps the weights. Resuming would not help, so is not offered.
            (folder.path / MODEL).unlink(missing_ok=True)
            folder.release()
            raise TwopflError(fault)
        kept = _deliver(grid, roll, settings, state, weights)
        # A site may have come back too late for the model.
        unserved = {client.name for client in roll.present.values()} - kept
        missing = sorted({*roll.absent(), *unserved}) if settings.engine == "deployment" else []
        if settings.dataset.source == "files":
            # The clients are done, and their cores are free.
            devices.prepare_thread(min(cores(), settings.workers or cores()))
            keep_advice(folder.path, network, Site.of("all", dataset), settings)
            devices.prepare_thread(settings.threads)
        return recorder.finish(settings, missing, len(kept) * weights.nbytes)


def _deliver(
    grid: Grid, roll: Roll, settings: Settings, state: Checkpoint, weights: Weights
) -> set[str]:
    """Clients that a protocol deals have nothing to keep."""
    if settings.engine != "deployment" and settings.dataset.source != "sites":
        return set()
    task = Task(settings=settings, round=state.rounds + 1, labels_by_class=[], keep_as=state.name)
    return deliver(grid, roll, task, to_record(weights))


def _as_agreed(settings: Settings, state: Checkpoint | None) -> Settings:
    """With what the run has fixed for all its sites. A simulation's work most of that out alike."""
    if state is None:
        return settings
    dataset = settings.dataset.but(format_1=state.format_1)
    if settings.engine == "deployment" and dataset.is_own:
        dataset = dataset.but(channels=state.shape[2], common_scale=state.common_scale)
    return settings.but(dataset=dataset)


def _check_unchanged(state: Checkpoint, dataset: Dataset, roll: Roll, deployed: bool) -> None:
    """The roll has compared each client's own data."""
    if not deployed and (gone := state.sites.keys() - {c.name for c in roll.present.values()}):
        raise DataChanged(min(gone))
    before = state.classes, state.shape[:2], state.fingerprint or dataset.fingerprint
    if before != (dataset.classes, dataset.train.images.shape[:2], dataset.fingerprint):
        raise DataChanged("the test set" if dataset.test else "the federation")


def _load(settings: Settings) -> Dataset:
    """Loading here, before any client is asked, makes the one download that they all then read."""
    if settings.engine == "deployment" and settings.dataset.is_own:
        dataset = read_server(settings.dataset)
    else:
        dataset = server_data(settings.dataset, settings.search)
    if settings.class_shares and len(settings.class_shares) != len(dataset.classes):
        raise TwopflError(
            f"class_shares has {len(settings.class_shares)} numbers. Give one for each class: "
            f"{', '.join(dataset.classes)}."
        )
    return dataset


def _check_roll(roll: Roll, dataset: Dataset, device: torch.device) -> None:
    clients = roll.known.values()
    if device.type == "cuda" and all(client.device == "cpu" for client in clients):
        log.warning(
            "This machine has a GPU, but Flower gave it to no client. "
            "Add client-resources-num-gpus=0.1 to --federation-config"
        )
    check_scorable(dataset, (client.scored_on for client in clients))
    if dataset.test is None:
        log.info(
            "No test set: accuracy is measured on %d images that the sites keep out of training",
            sum(client.scored_on for client in clients),
        )


def _first_state(settings: Settings, dataset: Dataset, roll: Roll) -> Checkpoint:
    height, width, _ = dataset.train.images.shape
    channels = settings.dataset.channels or max(site.channels for site in roll.known.values())
    state = Checkpoint(
        name=new_name(settings),
        classes=dataset.classes,
        shape=(height, width, channels),
        sites={},
        fingerprint=dataset.fingerprint,
        common_scale=common_scale(site.scale for site in roll.known.values()),
        progress=Progress(course=Course(labelled=Census(settings, roll.known.values()).labelled)),
    )
    for name, site in roll.known.items():
        if site.scale and (misfit := site.scale.misfit(state.common_scale)):
            raise DataProblems(name, [misfit])
    state.sites = roll.known  # Shared, so that a site which joins late is saved too.
    return state
