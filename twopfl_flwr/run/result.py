"""What result.json holds."""

from pathlib import Path
from typing import Literal

from twopfl_flwr.config.schema import ClientType, Frozen
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.layout import RESULT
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


def read_result(folder: Path) -> RunResult:
    path = folder / RESULT
    try:
        return RunResult.model_validate_json(path.read_bytes())
    except OSError as error:
        raise TwopflError(
            f"{folder} holds no finished run. Give a run's folder, or resume it."
        ) from error
    except ValueError as error:
        raise TwopflError(f"{path} is damaged, or is from a newer release.") from error
