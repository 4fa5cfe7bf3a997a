"""One job from start to finish, on whichever Grid it is given."""

import logging
import shutil
import time

from flwr.serverapp import Grid

from twopfl_flwr.config.removed import warn_if_changed
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.console import show_log
from twopfl_flwr.errors import TwopflError, explained_memory_errors
from twopfl_flwr.layout import CHECKPOINT, MEMORY, NAME, RESULT
from twopfl_flwr.outcomes import read_result
from twopfl_flwr.run import checkpoint, display
from twopfl_flwr.run.folder import RunFolder, resume_hint
from twopfl_flwr.run.rescoring import rescore
from twopfl_flwr.run.restore import restore_model
from twopfl_flwr.run.training import train
from twopfl_flwr.strategy.delivery import deliver
from twopfl_flwr.strategy.deployed_clients import Register
from twopfl_flwr.strategy.setup import Setup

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
    state = weights = None
    if folder.has_checkpoint:
        folder.claim(settings)
        restore_model(folder.path)
        state, weights = checkpoint.read(folder.path / CHECKPOINT)
    is_finished = state is not None and (folder.path / RESULT).exists()
    setup = Setup(grid, settings, register, state, is_finished)
    # A deployment may stop while it waits for its sites, and must then be there to resume.
    if deployed:
        folder.claim(settings)
    setup.gather()

    if is_finished and weights is not None:
        result = read_result(folder.path)
        kept = deliver(setup, weights, result)
        result = result.but(missing=[name for name in result.missing if name not in kept])
        folder.write(RESULT, result.serialise())
    else:
        setup.agree(folder.name())
        folder.claim(settings.but(protocol=setup.settings.protocol))
        if settings.hides_counts:
            folder.write(NAME, setup.state.name.encode())
        log.info("Run folder: %s", folder.path)
        if not setup.state.is_trained:
            warn_if_changed(settings.recipe, "goes on")
        if settings.trains:
            result = train(grid, setup, folder, weights, started)
        else:
            result = rescore(setup, folder, started)
    shutil.rmtree(folder.path / MEMORY, ignore_errors=True)
    display.show_result(result, by_site=deployed or settings.dataset.source == "sites")
    if settings.report:
        from twopfl_flwr.report.write import write_report

        write_report(folder.path)
    log.info("Saved in %s", folder.path)
