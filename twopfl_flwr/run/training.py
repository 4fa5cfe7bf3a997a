"""Trains a run's model, scores it, and leaves it with the sites."""

import logging
from contextlib import ExitStack
from copy import copy

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid

from twopfl_flwr.adaptation.site import Look
from twopfl_flwr.client.artifacts import keep_advice
from twopfl_flwr.config.compose import compose
from twopfl_flwr.data.local import Site
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.evaluation.decision import Decision
from twopfl_flwr.host import cores
from twopfl_flwr.layout import MODEL
from twopfl_flwr.learning import devices
from twopfl_flwr.learning.model_file import Usage
from twopfl_flwr.learning.network import initial_weights
from twopfl_flwr.messages import Weights
from twopfl_flwr.outcomes import RunResult
from twopfl_flwr.run import board, display
from twopfl_flwr.run.folder import RunFolder
from twopfl_flwr.run.recorder import Recorder
from twopfl_flwr.strategy import TwoPFL
from twopfl_flwr.strategy.assessment import assess, calibrate
from twopfl_flwr.strategy.delivery import deliver
from twopfl_flwr.strategy.setup import Setup
from twopfl_flwr.strategy.state import Progress

log = logging.getLogger(__name__)


def train(
    grid: Grid, setup: Setup, folder: RunFolder, resumed: Weights | None, started: float
) -> RunResult:
    settings, state, clients = setup.settings, setup.state, setup.clients
    if state.rounds:
        log.info("Resuming after round %d", state.rounds)
    folder.keep_rounds(max(state.rounds - 1, 0))
    setup.build_model()
    with ExitStack() as stack:
        shows = [stack.enter_context(display.progress(sum(settings.rounds), settings.masks))]
        if settings.tensorboard:
            shows.append(stack.enter_context(board.curves(folder.path, state.rounds)))
        strategy = TwoPFL(setup, resumed)
        recorder = Recorder(folder, setup, shows, started)
        weights = strategy.weights(_rounds(grid, setup, strategy, recorder))
    totals = strategy.exchange.totals
    if fault := recorder.collapse(totals):
        # The checkpoint keeps the weights. Resuming would not help, so is not offered.
        (folder.path / MODEL).unlink(missing_ok=True)
        folder.release()
        raise TwopflError(fault)
    baseline = _from_labels_only(grid, setup, weights) if settings.compare else None
    setup.network.load(weights)
    warnings = []
    if not (awaited := strategy.exchange.awaited):
        warnings = calibrate(setup, totals)
    elif state.usage == Usage(Decision(), None):  # If not, it was calibrated before it stopped.
        raise TwopflError(
            f"To calibrate the model without {listing(awaited)} would expose their sums. Start "
            "them, and resume."
        )
    assessment = assess(setup, weights, baseline)
    recorder.save_final(weights)
    result = recorder.result(assessment, totals["val"], warnings)
    kept = deliver(setup, weights, result)
    # A site may have come back too late for the model.
    unserved = {client.name for client in clients.present.values()} - kept
    missing = sorted({*clients.absent(), *unserved}) if settings.engine == "deployment" else []
    if settings.dataset.source == "files":
        # The clients are done, and their cores are free.
        devices.prepare_thread(min(cores(), settings.workers or cores()))
        everything = Site.of("all", setup.dataset)
        keep_advice(folder.path, setup.network, everything, settings, state.usage, Look())
        devices.prepare_thread(settings.threads)
    sent = strategy.exchange.bytes + assessment.bytes + len(kept) * weights.nbytes
    return recorder.finish(result.but(missing=missing, closing_bytes=sent))


def _from_labels_only(grid: Grid, setup: Setup, final: Weights) -> Weights:
    """The same federation's model, had it no unlabelled images and no earlier model."""
    log.info("Training on the labels only, to compare with")
    other, masks = copy(setup), setup.network.masks
    other.settings = setup.settings.but(method=compose(["method=labels-only"]).method)
    other.state = setup.state.model_copy(update={"progress": Progress()})
    first, _ = masks.split(initial_weights(setup.network.spec, setup.settings.seed))
    strategy = TwoPFL(other, masks.join(first, masks.split(final)[1]))
    arrays = strategy.initial_arrays
    while not other.state.is_trained:
        messages = strategy.configure_train(0, arrays, ConfigRecord(), grid)
        arrays = strategy.aggregate_train(0, setup.clients.send(messages))[0] or arrays
    return strategy.weights(arrays)


def _rounds(grid: Grid, setup: Setup, strategy: TwoPFL, recorder: Recorder) -> ArrayRecord:
    """Flower's loop over the Strategy's four hooks, with checkpoints and less waiting.

    Each model is scored while the clients train the next, and replies are read as they come.
    """
    strategy.summary()
    arrays, state = strategy.initial_arrays, setup.state
    unscored = None
    if resumed := state.progress.last_round:  # Before any client captures a CUDA graph.
        recorder.score(resumed, strategy.weights(arrays))
    while not strategy.is_finished:
        number, is_trained = state.rounds + 1, state.is_trained
        configure = strategy.configure_evaluate if is_trained else strategy.configure_train
        messages = configure(number, arrays, ConfigRecord(), grid)
        replies = setup.clients.send(messages)
        if unscored:
            recorder.score(unscored, strategy.weights(arrays))
            unscored = None
        if is_trained:
            if strategy.aggregate_evaluate(number, replies) is not None:
                recorder.add(strategy.exchange.totals, strategy.ended_phase)
        elif averaged := strategy.aggregate_train(number, replies)[0]:
            arrays, unscored = averaged, state.progress.last_round
            recorder.add(strategy.exchange.totals, strategy.ended_phase)
            recorder.save(strategy.weights(arrays))
    return arrays
