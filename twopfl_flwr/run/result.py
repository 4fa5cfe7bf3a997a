"""What result.json holds."""

from typing import Literal

from twopfl_flwr.config.schema import ClientType, Frozen
from twopfl_flwr.learning.scoring import Metrics
from twopfl_flwr.messages import Confusion
from twopfl_flwr.strategy.records import PhaseRecord

FORMAT = 1


class PhaseResult(PhaseRecord):
    accuracy: float | None


class SiteResult(Frozen):
    name: str
    type: ClientType
    labels_by_class: list[int]
    unlabelled: int
    scored_on: int
    accuracy: float | None


class Calibration(Frozen):
    """By equal step of confidence."""

    images: list[int]
    correct: list[int]
    promised: list[float]


class RunResult(Metrics):
    format: int
    scored_on: Literal["test set", "sites"]
    val_accuracy: float | None
    seconds: float
    images_trained: int
    phases: list[PhaseResult]
    classes: list[str]
    confusion: Confusion
    calibration: Calibration
    sites: list[SiteResult]
    missing: list[str]  # Sites that did not get the final model.
    timing: dict[str, float]
