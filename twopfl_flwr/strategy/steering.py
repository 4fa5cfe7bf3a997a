"""The decisions between rounds: what comes next, at which φ, and when to back off.

They rest on clients' counts alone, never on a data set's test or validation split.
"""

import logging
from bisect import bisect_left
from dataclasses import replace

from pydantic import BaseModel

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.strategy.plan import Round, plan_rounds
from twopfl_flwr.strategy.tally import Tally
from twopfl_flwr.strategy.thresholds import Choice, Evidence, Thresholds
from twopfl_flwr.strategy.watch import Watch

log = logging.getLogger(__name__)


class Course(BaseModel):
    """All that has been learnt and decided so far. With the settings, it fixes what comes next."""

    labelled: int  # When the run began.
    phi: Choice | None = None  # The latest in use.
    evidence: Evidence = Evidence()
    watch: Watch = Watch()
    backed_off_after: int | None = None
    stopped_after: int | None = None
    stages_ended_after: dict[int, int] = {}


class Steering:
    def __init__(self, settings: Settings, classes: int, course: Course) -> None:
        self._settings, self._course = settings, course
        self._thresholds = Thresholds(settings.threshold, classes, course.evidence)
        self._replan()

    def round(self, number: int) -> Round:
        return self.plan[number - 1]

    def follows_phase(self, number: int) -> bool:
        """Whether this exchange sends out a phase's final model."""
        return number > len(self.plan) or (
            number > 1 and self.round(number - 1).phase != self.round(number).phase
        )

    def unmixes(self, number: int) -> bool:
        """From the round before the first pseudo-labels, as they set the course for the rest."""
        turns = self._labelling_rounds
        return (
            self._settings.recipe.unmix
            and number > 2
            and (number in turns or [number + 1] == turns[:1])
        )

    def can_validate(self, number: int) -> bool:
        """Held-out labels can judge a model until it has trained on them."""
        return number > 1 and self.round(number - 1).hold_out

    def begin(self, number: int) -> tuple[Choice | None, Choice | None]:
        """The φ to pseudo-label at, and the φ at which to judge a phase that just ended."""
        survey = None
        if self.follows_phase(number) and any(turn.phase.threshold for turn in self.plan):
            survey = self._course.phi or self._choose(min(number, len(self.plan)))
        if number > len(self.plan) or not self.round(number).pseudo_label:
            return None, survey
        return self._choose(number), survey

    def conclude(self, number: int, phi: Choice | None, tally: Tally) -> None:
        """Learn from a round's reports, which describe the model of the round before."""
        course, watch = self._course, self._course.watch
        course.phi = phi or course.phi
        course.evidence.observe(tally)
        if (accuracy := tally.held_out_accuracy) is None:
            return
        if bisect_left(self._labelling_rounds, number) == 0:
            watch.before_pseudo_labels.append(accuracy)
        elif self._can_show_harm(number - 1) and watch.shows_harm(
            accuracy, tally.held_out, course.backed_off_after is not None
        ):
            self._back_off(number, accuracy)
        stage = self.round(number - 1).stage
        watch.follow(accuracy, stage)
        if self._settings.patience and watch.rounds_without_gain >= self._settings.patience:
            self._end_stage(number, stage)

    def _replan(self) -> None:
        plan = plan_rounds(self._settings, self._course.labelled)
        for stage, number in self._course.stages_ended_after.items():
            plan[number:] = [turn for turn in plan[number:] if turn.stage != stage]
        if stop := self._course.stopped_after:
            plan[stop:] = [replace(turn, pseudo_label=False) for turn in plan[stop:]]
        self.plan = plan
        self._labelling_rounds = [n for n, turn in enumerate(plan, 1) if turn.pseudo_label]

    def _choose(self, number: int) -> Choice:
        if self._course.backed_off_after:
            return self._thresholds.strictest()
        turns = self._labelling_rounds
        progress = bisect_left(turns, number) / max(len(turns) - 1, 1)
        phases = self._settings.method.phases
        schedules = (phase.threshold for phase in (self.round(number).phase, *phases))
        return self._thresholds.choose(next(filter(None, schedules)), min(progress, 1))

    def _can_show_harm(self, number: int) -> bool:
        """Where rounds alternate, only harm that outlasts one on true labels reaches the end."""
        passing = self.round(number).pseudo_label and not self.plan[-1].pseudo_label
        return self._settings.recipe.back_off and not passing

    def _back_off(self, number: int, accuracy: float) -> None:
        course = self._course
        if not any(turn.pseudo_label for turn in self.plan[number:]):
            return
        stop = course.backed_off_after is not None
        if course.backed_off_after is None:
            course.backed_off_after = number
        elif not any(turn.pseudo_label for turn in self.plan[course.backed_off_after : number - 1]):
            return  # The model just judged has not yet trained at the raised φ.
        if stop:
            course.stopped_after = number
            self._replan()
        log.warning(
            "Pseudo-labels seem to do harm: accuracy on held-out labels fell from %.1f%% to "
            "%.1f%%. %s",
            100 * course.watch.baseline,
            100 * accuracy,
            "Going on with true labels only" if stop else "Raising φ to the top of its range",
        )

    def _end_stage(self, number: int, stage: int) -> None:
        if skipped := sum(turn.stage == stage for turn in self.plan[number:]):
            self._course.stages_ended_after[stage] = number
            self._replan()
            log.info("Accuracy on held-out labels has levelled off; skipping %d rounds", skipped)
