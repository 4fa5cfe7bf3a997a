"""Watches the Strategy: scores each round's model, shows it, and writes it down."""

import time
from collections.abc import Sequence

import torch

from twopfl_flwr import host, scoring
from twopfl_flwr.data.images import Dataset
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.layout import CHECKPOINT, MODEL, RESULT
from twopfl_flwr.learning import devices, model_file
from twopfl_flwr.learning.network import Network
from twopfl_flwr.messages import Scores, Weights
from twopfl_flwr.outcomes import (
    FORMAT,
    Calibration,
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
        last = self._state.progress.last_round
        # Now, so that the coordinator has the model even if the closing exchange never happens.
        if last and last.round == last.rounds:
            self._network.load(weights)
            self._save_model()

    def finish(self, missing: list[str]) -> RunResult:
        """Save the result, whose presence marks a finished run."""
        dataset, scores, by_site = self._dataset, self._scores, self._tally.test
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
            confusion=scores.confusion,
            calibration=Calibration(**detail.model_dump(include=set(Calibration.model_fields))),
            sites=[
                SiteResult(
                    **site.model_dump(include=set(SiteResult.model_fields)),
                    type=site.type,
                    accuracy=_accuracy(by_site.get(name)),
                )
                for name, site in sorted(self._state.sites.items())
            ],
            missing=missing,
            timing=self._clock.seconds,
            environment={
                **host.environment(),
                "cpu": torch.backends.cpu.get_cpu_capability(),
                "device": devices.describe([self._network.device]),
            },
        )
        self._folder.write(RESULT, result.model_dump_json(indent=1).encode())
        return result

    def _save_model(self) -> None:
        self._folder.write(MODEL, model_file.serialise(self._network, self._dataset.classes))

    def _write_round(self, record: RoundRecord) -> None:
        scored = RoundResult(**record.model_dump(), accuracy=_accuracy(self._scores))
        self._folder.add_round(scored.model_dump())
        for show in self._shows:
            show(scored)


def _accuracy(scores: Scores | None) -> float | None:
    return scoring.accuracy(scores.confusion) if scores else None
