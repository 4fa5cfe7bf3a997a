"""Watches the Strategy: scores each round's model, shows it, and writes it down."""

import logging
import time
from collections.abc import Sequence

import torch

from twopfl_flwr import host, scoring
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.data.images import Dataset
from twopfl_flwr.data.repeats import joint_fingerprint
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.layout import CHECKPOINT, MODEL, RESULT
from twopfl_flwr.learning import devices, model_file
from twopfl_flwr.learning.network import Network
from twopfl_flwr.messages import Scores, Weights
from twopfl_flwr.outcomes import (
    FORMAT,
    PhaseRecord,
    PhaseResult,
    RoundRecord,
    RoundResult,
    RunResult,
    SiteResult,
)
from twopfl_flwr.run.checkpoint import Checkpoint
from twopfl_flwr.run.display import ShowRound
from twopfl_flwr.run.folder import RunFolder
from twopfl_flwr.stopwatch import Stopwatch
from twopfl_flwr.strategy.tally import Tally

log = logging.getLogger(__name__)
_TRIAL_STEPS = 60  # A run cut to less than one default round only tries out a set-up.


class Recorder:
    def __init__(
        self,
        folder: RunFolder,
        state: Checkpoint,
        dataset: Dataset,
        network: Network,
        shows: Sequence[ShowRound],
        started: float,
    ) -> None:
        self._folder, self._state, self._ledger = folder, state, state.ledger
        self._dataset, self._network, self._shows = dataset, network, shows
        self.has_test_set = dataset.test is not None
        self._started = started - state.ledger.seconds
        self._clock = Stopwatch(state.ledger.timing)
        self._clock.add({"start_up": time.perf_counter() - started})
        self._unscored: RoundRecord | None = None
        self._scores: Scores | None = None  # Of the last round's model.
        self._tally = Tally(len(dataset.classes))

    def round_ended(self, record: RoundRecord, weights: Weights) -> None:
        with self._clock.timing("scoring"):
            self._network.load(weights)
            if test := self._dataset.test:
                self._scores = scoring.score(self._network, test, record.round == record.rounds)
        if test:
            self._write_round(record)
        else:
            self._unscored = record

    def exchange_ended(self, tally: Tally, phase: PhaseRecord | None) -> None:
        self._tally = tally
        self._clock.add(tally.clock.seconds)
        self._ledger.images_trained += tally.images_trained
        if self._unscored:
            self._scores = scoring.total(list(tally.test.values())) if tally.test else None
            self._write_round(self._unscored)
            self._unscored = None
        if phase:
            accuracy = _accuracy(self._scores)
            self._ledger.phases.append(PhaseResult(**phase.model_dump(), accuracy=accuracy))

    def progressed(self, weights: Weights) -> None:
        self._ledger.seconds = time.perf_counter() - self._started
        self._folder.write(CHECKPOINT, self._state.serialise(weights))
        # Now, so that the coordinator has the model even if the closing exchange never happens.
        if self._state.is_trained:
            self._network.load(weights)
            self._save_model()

    def collapse(self, settings: Settings) -> str | None:
        """Judged on training labels, as a model may be sound and still fail on unlike images."""
        fit = scoring.total(list(self._tally.fit.values()))
        if not scoring.is_at_chance(fit.confusion):
            return None
        fault = "The model does no better than chance, even on the images that it was trained on."
        is_trial = self._state.rounds * settings.recipe.max_steps <= _TRIAL_STEPS
        if is_trial and not scoring.is_constant(fit):
            log.warning("%s A run this short has not learnt yet; give it more steps", fault)
            return None
        return (
            f"Training collapsed. {fault} Lower recipe.learning_rate, and see with "
            "`twopfl check --preview` that the images and labels are right."
        )

    def finish(self, settings: Settings, missing: list[str], delivered_bytes: int) -> RunResult:
        """Save the result, whose presence marks a finished run."""
        dataset, scores, by_site = self._dataset, self._scores, self._tally.test
        sites, own_data = self._state.sites, settings.dataset.source == "sites"
        fingerprints = {name: site.fingerprint for name, site in sites.items() if own_data}
        if not (self._folder.path / MODEL).exists():
            self._save_model()
        if not scores or not (detail := scores.detail):
            raise TwopflError(
                "The model is saved, but no site that can score it answered. Start one with labels."
            )
        val = scoring.total(list(self._tally.val.values())) if self._tally.val else None
        if dataset.val:
            val = scoring.score(self._network, dataset.val, detailed=False)
        result = RunResult(
            **scoring.metrics(scores.confusion, detail).model_dump(),
            format=FORMAT,
            scored_on="test set" if self.has_test_set else "sites",
            val_accuracy=_accuracy(val),
            seconds=time.perf_counter() - self._started,
            images_trained=self._ledger.images_trained,
            phases=self._ledger.phases,
            classes=list(dataset.classes),
            confusion=scoring.as_table(scores.confusion, len(dataset.classes)).tolist(),
            calibration=scoring.calibration(detail),
            sites=[
                SiteResult(
                    **site.model_dump(include=set(SiteResult.model_fields)),
                    type=site.type,
                    accuracy=_accuracy(by_site.get(name)),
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
            closing_bytes=self._tally.bytes + delivered_bytes,
        )
        self._folder.write(RESULT, result.serialise())
        return result

    def _save_model(self) -> None:
        state = self._state
        self._folder.write(MODEL, model_file.serialise(self._network, state.classes, state.scales))

    def _write_round(self, record: RoundRecord) -> None:
        scored = RoundResult(**record.model_dump(), accuracy=_accuracy(self._scores))
        self._folder.add_round(scored.model_dump())
        for show in self._shows:
            show(scored)


def _accuracy(scores: Scores | None) -> float | None:
    return scoring.accuracy(scores.confusion) if scores else None
