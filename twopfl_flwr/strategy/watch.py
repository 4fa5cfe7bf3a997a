"""Reads the accuracy on held-out labels for a plateau, and for harm from pseudo-labels."""

import math

# A fall counts as harm beyond this many standard deviations of the number of errors.
_HARM_DEVIATIONS = 2


class Watch:
    def __init__(self) -> None:
        self.before_pseudo_labels: list[float] = []
        self._best = -1.0
        self._stage = 0
        self.rounds_without_gain = 0

    def follow(self, accuracy: float, stage: int) -> None:
        if stage != self._stage or accuracy > self._best:
            self._stage, self._best, self.rounds_without_gain = stage, accuracy, 0
        else:
            self.rounds_without_gain += 1

    @property
    def baseline(self) -> float:
        """The worst of the later rounds on true labels: they too waver with the learning rate."""
        return min(self.before_pseudo_labels[len(self.before_pseudo_labels) // 2 :], default=0)

    def shows_harm(self, accuracy: float, images: int) -> bool:
        errors_before = (1 - self.baseline) * images
        return (self.baseline - accuracy) * images > _HARM_DEVIATIONS * math.sqrt(errors_before + 1)
