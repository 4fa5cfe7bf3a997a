"""Chooses φ, the confidence that a pseudo-label needs."""

from dataclasses import dataclass

from twopfl_flwr.config.schema import Schedule, Threshold


@dataclass(frozen=True)
class Choice:
    by_class: list[float]
    reason: str

    @property
    def mean(self) -> float:
        return round(sum(self.by_class) / len(self.by_class), 6)


def choose(schedule: Schedule, settings: Threshold, progress: float, classes: int) -> Choice:
    """`progress` runs from 0 at the first pseudo-labelling round to 1 at the last."""
    if schedule == "fixed":
        return Choice([settings.value] * classes, "fixed")
    low, high = settings.range
    phi = round(high + (low - high) * progress, 6)
    return Choice([phi] * classes, f"falling from {high:g} to {low:g}")
