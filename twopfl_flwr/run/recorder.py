"""Scores each round's model, shows it, and writes it down."""

import logging
import time
from collections.abc import Sequence

import numpy as np
import torch

from twopfl_flwr import host
from twopfl_flwr.data.repeats import joint_fingerprint
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.evaluation import intervals, noisy, scoring
from twopfl_flwr.evaluation.intervals import Estimate
from twopfl_flwr.evaluation.scoring import Scored
from twopfl_flwr.layout import CARD, CHECKPOINT, MODEL, RESULT
from twopfl_flwr.learning import devices, model_file
from twopfl_flwr.messages import ACTIVITIES, Weights
from twopfl_flwr.outcomes import (
    FORMAT,
    PhaseRecord,
    PhaseResult,
    RoundRecord,
    RoundResult,
    RunResult,
)
from twopfl_flwr.report import model_card
from twopfl_flwr.run import checkpoint
from twopfl_flwr.run.display import ShowRound
from twopfl_flwr.run.folder import RunFolder
from twopfl_flwr.run.sites import noisy_result, noisy_scores, site_result
from twopfl_flwr.statistics import Floats, Statistics
from twopfl_flwr.stopwatch import Stopwatch
from twopfl_flwr.strategy import privacy
from twopfl_flwr.strategy.exchange import Exchange
from twopfl_flwr.strategy.setup import Setup

log = logging.getLogger(__name__)
_TRIAL_STEPS = 60  # A run cut to less than one default round only tries out a set-up.
_DROWNED = (
    "No site has enough scored patients to stand out from the privacy noise. Before using the "
    "model, score it at each site on new labelled images, with `twopfl evaluate`."
)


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
        self._accuracy: Estimate | None = None  # Of the last round's model.

    def score(self, record: RoundRecord, weights: Weights) -> None:
        """Without a test set, the sites' replies will score this round's model."""
        with self._clock.timing("scoring"):
            self._network.load(weights)
            if not self._dataset.test:
                self._awaiting_sites = record
                return
            scored = Scored.of(self._network, self._dataset.scored)
            self._accuracy = intervals.proportion(scored.moments())
        self._write_round(record)

    def add(self, totals: Statistics, ended_phase: PhaseRecord | None) -> None:
        if totals["seconds"].any():
            self._clock.add(dict(zip(ACTIVITIES, totals["seconds"].tolist(), strict=True)))
        self._ledger.images_trained += int(totals["images_trained"])
        if self._awaiting_sites:
            self._accuracy = intervals.proportion(totals["test"])
            self._write_round(self._awaiting_sites)
            self._awaiting_sites = None
        if ended_phase:
            accuracy = scoring.fields(accuracy=self._accuracy)
            self._ledger.phases.append(PhaseResult(**ended_phase.model_dump(), **accuracy))

    def save(self, weights: Weights) -> None:
        self._ledger.seconds = time.perf_counter() - self._started
        self._folder.write(CHECKPOINT, checkpoint.serialise(self._state, weights))
        # Now, so that the coordinator has the model even if the final evaluation never happens.
        if self._state.is_trained:
            self._network.load(weights)
            self.save_model()

    def save_final(self, weights: Weights) -> None:
        """With its decision and familiarity.

        The checkpoint keeps the ledger of the last round, as resuming repeats the final evaluation.
        """
        saved, _ = checkpoint.read(self._folder.path / CHECKPOINT)
        saved.decision, saved.reference = self._state.decision, self._state.reference
        self._folder.write(CHECKPOINT, checkpoint.serialise(saved, weights))
        self.save_model()

    def collapse(self, totals: Statistics) -> str | None:
        """Judged on training labels, as a model may be sound and still fail on unlike images."""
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

    def result(self, assessment: Exchange, val: Floats | None, warnings: list[str]) -> RunResult:
        """`val` holds the moments of the sites' validation splits."""
        dataset, state, network = self._dataset, self._state, self._network
        sites, own_data = state.sites, self._settings.dataset.source == "sites"
        fingerprints = {name: site.fingerprint for name, site in sites.items() if own_data}
        settings, classes, totals = self._settings, state.classes, assessment.totals
        own = {name: assessment.by_site.get(name, {}) for name in sorted(sites)}
        if settings.is_private:
            scores = noisy_scores(own.values(), settings, classes)
            by_site = [noisy_result(sites[name], own[name], settings, classes) for name in own]
        else:
            scores = scoring.scores(totals, classes) if np.any(totals.get("confusion", 0)) else None
            by_site = [site_result(sites[n], own[n], totals, classes, own_data) for n in own]
        if dataset.test:
            details = Scored.of(network, dataset.scored, state.decision, classes).details()
            scores = scoring.scores(details, classes)
        if not scores and settings.is_private:
            scores, warnings = noisy.unmeasured(classes), [*warnings, _DROWNED]
        if not scores:
            raise TwopflError(
                "The model is saved, but no site that can score it answered. Start one with labels "
                "to spare, or give the server a dataset.test."
            )
        if dataset.val:
            val = Scored.of(network, [dataset.val]).moments()
        measured = [site.name for site in by_site if site.accuracy is not None]
        warnings = [*(warning for site in by_site for warning in site.warnings), *warnings]
        return RunResult(
            **dict(scores.but(warnings=warnings, decision=state.decision)),
            format=FORMAT,
            scored_on="test set" if dataset.test else "sites",
            measured_at=[] if dataset.test else measured,
            not_measured=[name for name in sorted(sites) if own_data and name not in measured],
            **scoring.fields(val_accuracy=None if val is None else intervals.proportion(val)),
            seconds=time.perf_counter() - self._started,
            images_trained=self._ledger.images_trained,
            phases=self._ledger.phases,
            sites=by_site,
            labels_by_class=state.all_counts.labels_by_class,
            unlabelled=state.all_counts.unlabelled,
            privacy=privacy.result(settings, state),
            missing=[],
            timing=self._clock.seconds,
            environment={
                **host.environment(),
                "cpu": torch.backends.cpu.get_cpu_capability(),
                "device": devices.describe([self._network.device]),
            },
            repeats=dataset.repeats + state.repeats + sum(site.repeats for site in sites.values()),
            # A run begun in format 1 reads its data in that way, so no other would match it.
            fingerprint=None
            if state.format_1 or settings.is_private
            else joint_fingerprint(dataset, fingerprints),
            closing_bytes=assessment.bytes,
        )

    def finish(self, result: RunResult) -> RunResult:
        """Save the result, whose presence marks a finished run."""
        result = result.but(seconds=time.perf_counter() - self._started)
        card = model_card.write(self._settings, result, self._state.shape)
        self._folder.write(
            CARD, model_card.with_hash(card, (self._folder.path / MODEL).read_bytes())
        )
        self._folder.write(RESULT, result.serialise())
        return result

    def save_model(self) -> None:
        state = self._state
        content = model_file.serialise(
            self._network, state.classes, state.scales, state.usage, self._settings
        )
        self._folder.write(MODEL, content)

    def _write_round(self, record: RoundRecord) -> None:
        scored = RoundResult(**record.model_dump(), **scoring.fields(accuracy=self._accuracy))
        self._folder.add_round(scored.model_dump())
        for show in self._shows:
            show(scored)
