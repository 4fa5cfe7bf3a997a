"""Chooses φ, the confidence that a pseudo-label needs."""

from dataclasses import dataclass

import numpy as np

from twopfl_flwr.config.schema import Schedule, Threshold
from twopfl_flwr.data.images import Integers
from twopfl_flwr.messages import CONFIDENCE_BINS
from twopfl_flwr.strategy.tally import Tally

# A pseudo-label is worth taking if it is wrong no more often than this.
_TOLERATED_ERROR = 0.4
# Evidence outweighs a belief once it could have shown this many errors.
_PRIOR_ERRORS = 4
# φ is never so high that it turns away more than this share of a class.
_MAX_REJECTED = 0.25
_EDGES = np.arange(CONFIDENCE_BINS) / CONFIDENCE_BINS


@dataclass(frozen=True)
class Choice:
    by_class: list[float]
    reason: str

    @property
    def mean(self) -> float:
        return round(sum(self.by_class) / len(self.by_class), 6)


class Thresholds:
    def __init__(self, settings: Threshold, classes: int) -> None:
        self._settings, self._classes = settings, classes
        self._held_out: Integers = np.zeros((classes, CONFIDENCE_BINS), np.int64)
        self._correct = self._unlabelled = self._held_out

    def observe(self, tally: Tally) -> None:
        """Keep the latest evidence of each kind."""
        if tally.held_out:
            self._held_out, self._correct = tally.held_out_confidence, tally.correct_confidence
        if tally.unlabelled_confidence.any():
            self._unlabelled = tally.unlabelled_confidence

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
        return Choice([round(phi, 6)] * self._classes, reason)

    def _tune(self, low: float, high: float) -> Choice:
        """Find how many more errors the model makes than its confidence admits, and allow for it.

        Without evidence it is believed to make none more, and a class to be like the rest.
        """
        # The top step says little about the confidences at which φ can lie.
        doubtful = slice(0, CONFIDENCE_BINS - 1)
        seen = self._held_out[:, doubtful]
        admitted = seen @ (1 - _EDGES[doubtful] - 0.5 / CONFIDENCE_BINS)
        made = (seen - self._correct[:, doubtful]).sum(1)
        overall = (made.sum() + _PRIOR_ERRORS) / (admitted.sum() + _PRIOR_ERRORS)
        excess = (made + _PRIOR_ERRORS * overall) / (admitted + _PRIOR_ERRORS)
        safe = np.clip(1 - _TOLERATED_ERROR / excess, low, high)

        below = self._unlabelled.cumsum(1) - self._unlabelled
        affordable = below <= _MAX_REJECTED * self._unlabelled.sum(1, keepdims=True)
        ceiling = np.clip((affordable * _EDGES).max(1), low, high)
        reason = (
            f"{seen.sum()} doubtful held-out images show {made.sum()} errors "
            f"where their confidence implies {admitted.sum():.1f}"
        )
        if lowered := int((ceiling < safe).sum()):
            reason += f"; lowered for {lowered} of the classes, which it would starve"
        return Choice(np.minimum(safe, ceiling).round(3).tolist(), reason)
