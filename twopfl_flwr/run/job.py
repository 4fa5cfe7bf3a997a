"""One job from start to finish, on whichever Grid it is given."""

import logging
import time
from contextlib import ExitStack

import torch
from flwr.serverapp import Grid

from twopfl_flwr.client.keepsakes import keep_advice
from twopfl_flwr.client.site import Site
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.console import show_log
from twopfl_flwr.data.images import Dataset
from twopfl_flwr.data.sites import read_server
from twopfl_flwr.data.sources import server_data
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.host import cores
from twopfl_flwr.layout import CHECKPOINT
from twopfl_flwr.learning import devices
from twopfl_flwr.learning.frozen import as_trained
from twopfl_flwr.learning.network import Network, initial_weights
from twopfl_flwr.messages import to_record
from twopfl_flwr.run import board, checkpoint, display
from twopfl_flwr.run.checkpoint import Checkpoint
from twopfl_flwr.run.folder import RunFolder, new_name, resume_hint
from twopfl_flwr.run.recorder import Recorder
from twopfl_flwr.strategy.census import Census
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
    dataset = _load(settings)
    # A deployment may stop while it waits for its sites, and must then be there to resume.
    if deployed or folder.has_checkpoint:
        folder.claim(settings)
    state, weights = (
        checkpoint.read(folder.path / CHECKPOINT) if folder.has_checkpoint else (None, None)
    )

    known, classes = state.sites if state else {}, len(dataset.classes)
    roll = (
        DeployedRoll(grid, settings, known, classes, register)
        if deployed
        else Roll(grid, settings, known)
    )
    roll.gather()
    if not deployed:
        settings = fit_to_nodes(settings, len(roll.present))
    introduce(roll.present, settings, dataset.classes)
    _check_roll(roll, settings, dataset, device)
    folder.claim(settings)
    log.info("Run folder: %s", folder.path)

    state = state or _first_state(settings, dataset, roll)
    dataset = dataset.with_channels(state.shape[2])
    if (state.classes, state.shape) != (dataset.classes, dataset.train.images.shape):
        raise TwopflError(
            "The data's classes or size have changed since the run began. Restore it."
        )
    if deployed and settings.dataset.is_own:
        settings = settings.but(dataset=settings.dataset.but(channels=state.shape[2]))
    if state.rounds:
        log.info("Resuming after round %d", state.rounds)
    folder.keep_rounds(max(state.rounds - 1, 0))

    blueprint, dataset = as_trained(settings.model, dataset, device)
    arrays = to_record(initial_weights(blueprint, settings.seed) if weights is None else weights)
    with devices.explained_memory_errors(), ExitStack() as stack:
        shows = [stack.enter_context(display.progress(sum(settings.rounds)))]
        if settings.tensorboard:
            shows.append(stack.enter_context(board.curves(folder.path, state.rounds)))
        network = Network(blueprint, device)
        recorder = Recorder(folder, state, dataset, network, shows, started)
        strategy = TwoPFL(settings, roll, state.progress, recorder, network.anatomy(), state.name)
        strategy.start(grid, arrays)
        if settings.dataset.source == "files":
            # The clients are done, and their cores are free.
            devices.prepare_thread(min(cores(), settings.workers or cores()))
            keep_advice(folder.path, network, Site.of("all", dataset), settings)
            devices.prepare_thread(settings.threads)
        result = recorder.finish(strategy.missing)
    display.show_result(result, by_site=deployed or settings.dataset.source == "sites")
    if settings.report:
        from twopfl_flwr.report.write import write_report

        write_report(folder.path)
    log.info("Saved in %s", folder.path)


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


def _check_roll(roll: Roll, settings: Settings, dataset: Dataset, device: torch.device) -> None:
    clients = roll.known.values()
    if device.type == "cuda" and all(client.device == "cpu" for client in clients):
        log.warning(
            "This machine has a GPU, but Flower gave it to no client. "
            "Add client-resources-num-gpus=0.1 to --federation-config"
        )
    if dataset.test is None:
        if not (images := sum(client.scored_on for client in clients)):
            raise TwopflError(
                "Nothing can score the model: there is no test set, and no site holds out a label. "
                "Set dataset.test, raise recipe.hold_out, or label more images."
            )
        log.info(
            "No test set: accuracy is measured on %d images that the sites keep out of training",
            images,
        )


def _first_state(settings: Settings, dataset: Dataset, roll: Roll) -> Checkpoint:
    height, width, _ = dataset.train.images.shape
    channels = settings.dataset.channels or max(site.channels for site in roll.known.values())
    state = Checkpoint(
        name=new_name(settings),
        classes=dataset.classes,
        shape=(height, width, channels),
        sites={},
        progress=Progress(course=Course(labelled=Census(settings, roll.known.values()).labelled)),
    )
    state.sites = roll.known  # Shared, so that a site which joins late is saved too.
    return state
