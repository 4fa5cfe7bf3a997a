"""Reads the accuracy on held-out labels for a plateau, and for harm from pseudo-labels."""

import math

from pydantic import BaseModel

# A fall counts as harm beyond this many standard deviations of the number of errors. Once harm
# has been seen, less will do to confirm it.
_TO_SUSPECT, _TO_CONFIRM = 2, 1


class Watch(BaseModel):
    before_pseudo_labels: list[float] = []
    best: float = -1
    stage: int = 0
    rounds_without_gain: int = 0

    def follow(self, accuracy: float, stage: int) -> None:
        if stage != self.stage or accuracy > self.best:
            self.stage, self.best, self.rounds_without_gain = stage, accuracy, 0
        else:
            self.rounds_without_gain += 1

    @property
    def baseline(self) -> float:
        """The worst of the later rounds on true labels: they too waver with the learning rate."""
        return min(self.before_pseudo_labels[len(self.before_pseudo_labels) // 2 :], default=0)

    def shows_harm(self, accuracy: float, images: int, suspected: bool) -> bool:
        errors_before = (1 - self.baseline) * images
        deviations = _TO_CONFIRM if suspected else _TO_SUSPECT
        return (self.baseline - accuracy) * images > deviations * math.sqrt(errors_before + 1)
