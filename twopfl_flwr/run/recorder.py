"""Scores each round's model, shows it, and writes it down."""

import logging
import time
from collections.abc import Sequence

import torch

from twopfl_flwr import host, scoring
from twopfl_flwr.data.repeats import joint_fingerprint
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.layout import CHECKPOINT, MODEL, RESULT
from twopfl_flwr.learning import devices, model_file
from twopfl_flwr.messages import ACTIVITIES, Weights
from twopfl_flwr.outcomes import (
    FORMAT,
    PhaseRecord,
    PhaseResult,
    RoundRecord,
    RoundResult,
    RunResult,
    SiteResult,
)
from twopfl_flwr.run import checkpoint
from twopfl_flwr.run.display import ShowRound
from twopfl_flwr.run.folder import RunFolder
from twopfl_flwr.statistics import Statistics
from twopfl_flwr.stopwatch import Stopwatch
from twopfl_flwr.strategy.exchange import Exchange
from twopfl_flwr.strategy.setup import Setup

log = logging.getLogger(__name__)
_TRIAL_STEPS = 60  # A run cut to less than one default round only tries out a set-up.


class Recorder:
    def __init__(
        self, folder: RunFolder, setup: Setup, shows: Sequence[ShowRound], started: float
    ) -> None:
        self._folder, self._settings, self._shows = folder, setup.settings, shows
        self._state, self._ledger = setup.state, setup.state.ledger
        self._dataset, self._network = setup.dataset, setup.network
        self._started = started - self._ledger.seconds
        self._clock = Stopwatch(self._ledger.timing)
        self._clock.add({"start_up": time.perf_counter() - started})
        self._awaiting_sites: RoundRecord | None = None
        # These two are of the last round's model.
        self._accuracy: float | None = None
        self._details: Statistics = {}
        self._exchange: Exchange

    def score(self, record: RoundRecord, weights: Weights) -> None:
        """Without a test set, the sites' replies will score this round's model."""
        with self._clock.timing("scoring"):
            self._network.load(weights)
            if not (test := self._dataset.test):
                self._awaiting_sites = record
                return
            probabilities = scoring.predict(self._network, test)
            self._accuracy = scoring.accuracy(scoring.hits(probabilities, test.labels))
            if record.round == record.rounds:
                self._details = scoring.details(probabilities, test.labels)
        self._write_round(record)

    def add(self, exchange: Exchange, ended_phase: PhaseRecord | None) -> None:
        self._exchange, totals = exchange, exchange.totals
        if totals["seconds"].any():
            self._clock.add(dict(zip(ACTIVITIES, totals["seconds"].tolist(), strict=True)))
        self._ledger.images_trained += int(totals["images_trained"])
        if self._awaiting_sites:
            self._accuracy, self._details = scoring.accuracy(totals["test"]), totals
            self._write_round(self._awaiting_sites)
            self._awaiting_sites = None
        if ended_phase:
            self._ledger.phases.append(
                PhaseResult(**ended_phase.model_dump(), accuracy=self._accuracy)
            )

    def save(self, weights: Weights) -> None:
        self._ledger.seconds = time.perf_counter() - self._started
        self._folder.write(CHECKPOINT, checkpoint.serialise(self._state, weights))
        # Now, so that the coordinator has the model even if the final evaluation never happens.
        if self._state.is_trained:
            self._network.load(weights)
            self._save_model()

    def collapse(self) -> str | None:
        """Judged on training labels, as a model may be sound and still fail on unlike images."""
        totals = self._exchange.totals
        if not scoring.is_at_chance(totals["fit"]):
            return None
        fault = "The model does no better than chance, even on the images that it was trained on."
        is_trial = self._state.rounds * self._settings.recipe.max_steps <= _TRIAL_STEPS
        if is_trial and not scoring.is_constant(totals["fit_ranks"]):
            log.warning("%s A run this short has not learnt yet; give it more steps", fault)
            return None
        return (
            f"Training collapsed. {fault} Lower recipe.learning_rate, and see with "
            "`twopfl check --preview` that the images and labels are right."
        )

    def finish(self, missing: list[str], delivered_bytes: int) -> RunResult:
        """Save the result, whose presence marks a finished run."""
        dataset, details, exchange = self._dataset, self._details, self._exchange
        sites, own_data = self._state.sites, self._settings.dataset.source == "sites"
        fingerprints = {name: site.fingerprint for name, site in sites.items() if own_data}
        if not (self._folder.path / MODEL).exists():
            self._save_model()
        if not details["confusion"].any():
            raise TwopflError(
                "The model is saved, but no site that can score it answered. Start one with labels."
            )
        val = exchange.totals["val"]
        if dataset.val:
            val = scoring.hits(scoring.predict(self._network, dataset.val), dataset.val.labels)
        result = RunResult(
            **scoring.metrics(details).model_dump(),
            format=FORMAT,
            scored_on="test set" if dataset.test else "sites",
            val_accuracy=scoring.accuracy(val),
            seconds=time.perf_counter() - self._started,
            images_trained=self._ledger.images_trained,
            phases=self._ledger.phases,
            classes=list(dataset.classes),
            confusion=details["confusion"].astype(int).tolist(),
            calibration=scoring.calibration(details),
            sites=[
                SiteResult(
                    **site.model_dump(include=set(SiteResult.model_fields)),
                    type=site.type,
                    accuracy=scoring.accuracy(exchange.hits_by_site.get(name)),
                    balanced_accuracy=scoring.balanced_accuracy(exchange.hits_by_site.get(name)),
                )
                for name, site in sorted(sites.items())
            ],
            missing=missing,
            timing=self._clock.seconds,
            environment={
                **host.environment(),
                "cpu": torch.backends.cpu.get_cpu_capability(),
                "device": devices.describe([self._network.device]),
            },
            repeats=dataset.repeats + sum(site.repeats for site in sites.values()),
            # A run begun in format 1 reads its data in that way, so no other would match it.
            fingerprint=None if self._state.format_1 else joint_fingerprint(dataset, fingerprints),
            closing_bytes=exchange.bytes + delivered_bytes,
        )
        self._folder.write(RESULT, result.serialise())
        return result

    def _save_model(self) -> None:
        state = self._state
        self._folder.write(MODEL, model_file.serialise(self._network, state.classes, state.scales))

    def _write_round(self, record: RoundRecord) -> None:
        scored = RoundResult(**record.model_dump(), accuracy=self._accuracy)
        self._folder.add_round(scored.model_dump())
        for show in self._shows:
            show(scored)
