"""What result.json holds."""

from twopfl_flwr.config.schema import Frozen
from twopfl_flwr.strategy.records import PhaseRecord

FORMAT = 1


class PhaseResult(PhaseRecord):
    accuracy: float


class RunResult(Frozen):
    format: int
    accuracy: float
    balanced_accuracy: float
    val_accuracy: float | None
    seconds: float
    images_trained: int
    phases: list[PhaseResult]
    classes: list[str]
    confusion: list[list[int]]  # Test images by true class, then by predicted class.
    timing: dict[str, float]
