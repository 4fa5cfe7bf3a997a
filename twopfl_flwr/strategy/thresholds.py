"""Chooses φ, the confidence that a pseudo-label needs."""

import numpy as np
from pydantic import BaseModel

from twopfl_flwr.config.schema import Frozen, Schedule, Threshold
from twopfl_flwr.messages import CONFIDENCE_BINS, Histogram
from twopfl_flwr.strategy.tally import Tally

# A pseudo-label is worth taking if it is wrong no more often than this.
_TOLERATED_ERROR = 0.4
# Evidence outweighs a belief once it could have shown this many errors.
_PRIOR_ERRORS = 4
# φ is never so high that it turns away more than this share of a class.
_MAX_REJECTED = 0.25
_EDGES = np.arange(CONFIDENCE_BINS) / CONFIDENCE_BINS


class Choice(Frozen):
    by_class: list[float]
    reason: str

    @property
    def mean(self) -> float:
        return round(sum(self.by_class) / len(self.by_class), 6)


class Evidence(BaseModel):
    """The latest counts of each kind."""

    held_out: Histogram | None = None
    correct: Histogram | None = None
    unlabelled: Histogram | None = None

    def observe(self, tally: Tally) -> None:
        if tally.held_out:
            self.held_out = tally.held_out_confidence.tolist()
            self.correct = tally.correct_confidence.tolist()
        if tally.unlabelled_confidence.any():
            self.unlabelled = tally.unlabelled_confidence.tolist()


class Thresholds:
    def __init__(self, settings: Threshold, classes: int, evidence: Evidence) -> None:
        self._settings, self._classes, self._evidence = settings, classes, evidence

    def choose(self, schedule: Schedule, progress: float) -> Choice:
        """`progress` runs from 0 at the first pseudo-labelling round to 1 at the last."""
        low, high = self._settings.range
        if schedule == "fixed":
            return self._for_all(self._settings.value or 0, "fixed")
        if schedule == "linear":
            return self._for_all(high + (low - high) * progress, f"falling from {high} to {low}")
        return self._tune(low, high)

    def strictest(self) -> Choice:
        settings = self._settings
        phi = max(settings.range[1], settings.value or 0)
        return self._for_all(phi, "backed off, as pseudo-labels did harm")

    def _for_all(self, phi: float, reason: str) -> Choice:
        return Choice(by_class=[round(phi, 6)] * self._classes, reason=reason)

    def _tune(self, low: float, high: float) -> Choice:
        """Find how many more errors the model makes than its confidence admits, and allow for it.

        Without evidence it is believed to make none more, and a class to be like the rest.
        """
        evidence, nothing = self._evidence, [[0] * CONFIDENCE_BINS] * self._classes
        held_out, correct, unlabelled = (
            np.array(counts or nothing)
            for counts in (evidence.held_out, evidence.correct, evidence.unlabelled)
        )
        # The top step says little about the confidences at which φ can lie.
        doubtful = slice(0, CONFIDENCE_BINS - 1)
        seen = held_out[:, doubtful]
        admitted = seen @ (1 - _EDGES[doubtful] - 0.5 / CONFIDENCE_BINS)
        made = (seen - correct[:, doubtful]).sum(1)
        overall = (made.sum() + _PRIOR_ERRORS) / (admitted.sum() + _PRIOR_ERRORS)
        excess = (made + _PRIOR_ERRORS * overall) / (admitted + _PRIOR_ERRORS)
        safe = np.clip(1 - _TOLERATED_ERROR / excess, low, high)

        below = unlabelled.cumsum(1) - unlabelled
        affordable = below <= _MAX_REJECTED * unlabelled.sum(1, keepdims=True)
        ceiling = np.clip((affordable * _EDGES).max(1), low, high)
        reason = (
            f"{seen.sum()} doubtful held-out images show {made.sum()} errors "
            f"where their confidence implies {admitted.sum():.1f}"
        )
        if lowered := int((ceiling < safe).sum()):
            reason += f"; lowered for {lowered} of the classes, which it would starve"
        return Choice(by_class=np.minimum(safe, ceiling).round(3).tolist(), reason=reason)
