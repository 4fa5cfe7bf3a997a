"""The stages and learning rates that every method shares, and early stopping."""

import logging

from pydantic import BaseModel

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.messages import Round

log = logging.getLogger(__name__)


class EarlyStopping(BaseModel):
    best: float = -1  # Accuracy on the held-out labels, within `stage`.
    stage: int = 0
    rounds_without_gain: int = 0
    ended_after: dict[int, int] = {}  # By stage, the round.


class Schedule:
    def __init__(self, settings: Settings, stopping: EarlyStopping) -> None:
        self._settings, self._stopping = settings, stopping

    @property
    def stage_lengths(self) -> list[int]:
        lengths = list(self._settings.rounds)
        for stage, number in sorted(self._stopping.ended_after.items()):
            lengths[stage] = number - sum(lengths[:stage])
        return lengths

    def __len__(self) -> int:
        return sum(self.stage_lengths)

    def round(self, number: int) -> Round:
        lengths, planned, recipe = self.stage_lengths, self._settings.rounds, self._settings.recipe
        stage = next(stage for stage in range(3) if number <= sum(lengths[: stage + 1]))
        index = number - 1 - sum(lengths[:stage])
        start, end = (recipe.learning_rate * level for level in recipe.decay[stage])
        slope = (end - start) / planned[stage]
        return Round(
            number=number,
            stage=stage,
            stage_lengths=lengths,
            learning_rates=(start + slope * index, max(0, start + slope * (index + 1))),
            # The last stage trains on the held-out labels too, so that none is wasted, unless they
            # are to set the final model's operating point.
            hold_out=any(planned[stage + 1 :]) or bool(self._settings.operating_point.positive),
        )

    def observe(self, number: int, accuracy: float) -> None:
        """`accuracy` is that of the model which round `number` started from."""
        stopping, stage = self._stopping, self.round(number - 1).stage
        if stage != stopping.stage or accuracy > stopping.best:
            stopping.stage, stopping.best, stopping.rounds_without_gain = stage, accuracy, 0
        else:
            stopping.rounds_without_gain += 1
        patience, left = self._settings.patience, sum(self.stage_lengths[: stage + 1]) - number
        if patience and stopping.rounds_without_gain >= patience and left > 0:
            stopping.ended_after[stage] = number
            log.info("Accuracy on held-out labels has levelled off; skipping %d rounds", left)
