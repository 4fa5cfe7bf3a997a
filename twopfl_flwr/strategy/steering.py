"""The decisions between rounds: what comes next, at which φ, and when to back off.

They rest on clients' counts alone, never on a data set's test or validation split.
"""

import logging
from dataclasses import replace

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.strategy.plan import Round, plan_rounds
from twopfl_flwr.strategy.tally import Tally
from twopfl_flwr.strategy.thresholds import Choice, Thresholds
from twopfl_flwr.strategy.watch import Watch

log = logging.getLogger(__name__)


class Steering:
    def __init__(self, settings: Settings, classes: int, labelled: int) -> None:
        self._settings = settings
        self.plan = plan_rounds(settings, labelled)
        self._phi: Choice | None = None  # The latest in use.
        self._thresholds = Thresholds(settings.threshold, classes)
        self._watch = Watch()
        self._backed_off_after: int | None = None

    def round(self, number: int) -> Round:
        return self.plan[number - 1]

    def follows_phase(self, number: int) -> bool:
        """Whether this exchange sends out a phase's final model."""
        return number > len(self.plan) or (
            number > 1 and self.round(number - 1).phase != self.round(number).phase
        )

    def can_validate(self, number: int) -> bool:
        """Held-out labels can judge a model until it has trained on them."""
        return number > 1 and self.round(number - 1).hold_out

    def begin(self, number: int) -> tuple[Choice | None, Choice | None]:
        """The φ to pseudo-label at, and the φ at which to judge a phase that just ended."""
        survey = None
        if self.follows_phase(number) and any(turn.phase.threshold for turn in self.plan):
            survey = self._phi or self._choose(min(number, len(self.plan)))
        if number > len(self.plan) or not self.round(number).pseudo_label:
            return None, survey
        self._phi = self._choose(number)
        return self._phi, survey

    def conclude(self, number: int, tally: Tally) -> None:
        """Learn from a round's reports, which describe the model of the round before."""
        self._thresholds.observe(tally)
        if (accuracy := tally.held_out_accuracy) is None:
            return
        earlier = self.plan[: number - 1]
        if not any(turn.pseudo_label for turn in earlier):
            self._watch.before_pseudo_labels.append(accuracy)
        elif self._settings.recipe.back_off and self._watch.shows_harm(accuracy, tally.held_out):
            self._back_off(number, accuracy)
        self._watch.follow(accuracy, earlier[-1].stage)
        if self._settings.patience and self._watch.rounds_without_gain >= self._settings.patience:
            self._end_stage(number, earlier[-1].stage)

    def _choose(self, number: int) -> Choice:
        if self._backed_off_after:
            return self._thresholds.strictest()
        turns = [index for index, turn in enumerate(self.plan, 1) if turn.pseudo_label]
        progress = sum(turn < number for turn in turns) / max(len(turns) - 1, 1)
        schedules = (turn.phase.threshold for turn in self.plan[number - 1 :] + self.plan)
        return self._thresholds.choose(next(filter(None, schedules)), min(progress, 1))

    def _back_off(self, number: int, accuracy: float) -> None:
        if not any(turn.pseudo_label for turn in self.plan[number:]):
            return
        stop = self._backed_off_after is not None
        if self._backed_off_after is None:
            self._backed_off_after = number
        elif not any(turn.pseudo_label for turn in self.plan[self._backed_off_after : number - 1]):
            return  # The model just judged has not yet trained at the raised φ.
        if stop:
            self.plan[number:] = [replace(turn, pseudo_label=False) for turn in self.plan[number:]]
        log.warning(
            "Pseudo-labels seem to do harm: accuracy on held-out labels fell from %.1f%% to "
            "%.1f%%. %s",
            100 * self._watch.baseline,
            100 * accuracy,
            "Going on with true labels only" if stop else "Raising φ to the top of its range",
        )

    def _end_stage(self, number: int, stage: int) -> None:
        later = [turn for turn in self.plan[number:] if turn.stage != stage]
        if skipped := len(self.plan) - number - len(later):
            self.plan[number:] = later
            log.info("Accuracy on held-out labels has levelled off; skipping %d rounds", skipped)
