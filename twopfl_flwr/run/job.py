"""One job from start to finish, on whichever Grid it is given."""

import logging
import time

from flwr.serverapp import Grid

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.data.sources import load_dataset
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.learning import devices
from twopfl_flwr.learning.models import Blueprint
from twopfl_flwr.learning.network import Network, initial_weights
from twopfl_flwr.messages import to_record
from twopfl_flwr.run import display
from twopfl_flwr.run.folder import RunFolder
from twopfl_flwr.run.recorder import Recorder
from twopfl_flwr.run.result import RunResult
from twopfl_flwr.strategy.roster import call_roll, fit_to_nodes, introduce
from twopfl_flwr.strategy.twopfl import TwoPFL

log = logging.getLogger(__name__)


def run_job(grid: Grid, settings: Settings) -> RunResult:
    started = time.perf_counter()
    display.show_log()
    devices.prepare_thread(settings.threads)
    device = devices.select_devices(settings.device)[0]
    # Loading here, before any client is asked, makes the one download that they all then read.
    dataset = load_dataset(settings.dataset, settings.search)
    if settings.class_shares and len(settings.class_shares) != len(dataset.classes):
        raise TwopflError(
            f"class_shares has {len(settings.class_shares)} numbers. Give one for each class: "
            f"{', '.join(dataset.classes)}."
        )
    roster = call_roll(grid, settings)
    settings = fit_to_nodes(settings, len(roster))
    introduce(roster, settings, dataset.classes)
    if device.type == "cuda" and all(client.device == "cpu" for client in roster.values()):
        log.warning(
            "This machine has a GPU, but Flower gave it to no client. "
            "Add client-resources-num-gpus=0.1 to --federation-config"
        )

    folder = RunFolder(settings)
    log.info("Run folder: %s", folder.path)
    blueprint = Blueprint(settings.model.name, dataset.train.images.shape, len(dataset.classes))
    weights = to_record(initial_weights(blueprint, settings.seed))
    with devices.explained_memory_errors(), display.progress(sum(settings.rounds)) as show:
        recorder = Recorder(folder, dataset, Network(blueprint, device), show)
        start_up = time.perf_counter() - started
        TwoPFL(settings, roster, recorder).start(grid, weights)
        result = recorder.finish(start_up, time.perf_counter() - started)
    display.show_result(result)
    log.info("Saved in %s", folder.path)
    return result
