"""What rounds.jsonl and result.json hold. Reports read them without importing PyTorch."""

from pathlib import Path
from typing import Literal

from twopfl_flwr.config.schema import ClientType, Frozen
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.layout import RESULT

FORMAT = 2


class RoundRecord(Frozen):
    round: int
    rounds: int  # In the whole job, as planned so far.
    phase: str
    threshold: float | None
    class_thresholds: list[float] | None
    threshold_reason: str | None
    # These four describe the model that the round started from.
    held_out_accuracy: float | None
    ldr: float | None
    pseudo_label_ratio: float | None
    pseudo_label_accuracy: float | None
    clients: int
    missing: list[str]  # Sites that were absent, or whose answer was dropped.
    images_trained: int
    bytes: int
    seconds: float
    cpu_seconds: float | None = None  # Of all clients. Deployed sites do not report theirs.


class PhaseRecord(Frozen):
    name: str
    rounds: int
    threshold: float | None
    ldr: float
    pseudo_label_ratio: float
    pseudo_label_accuracy: float | None


class RoundResult(RoundRecord):
    accuracy: float | None


class Metrics(Frozen):
    accuracy: float
    balanced_accuracy: float
    macro_f1: float
    recall: list[float | None]  # By class; None for one that does not occur.
    auc: float | None
    calibration_error: float


class PhaseResult(PhaseRecord):
    accuracy: float | None


class SiteResult(Frozen):
    name: str
    type: ClientType
    labels_by_class: list[int]
    unlabelled: int
    scored_on: int
    accuracy: float | None
    balanced_accuracy: float | None = None  # Format 1 has none.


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
    confusion: list[list[int]]  # By true class, then by predicted class.
    calibration: Calibration
    sites: list[SiteResult]
    missing: list[str]  # Sites that did not get the final model.
    timing: dict[str, float]
    environment: dict[str, str]  # Package versions and hardware, where the server ran.
    # Format 1 has none of these.
    repeats: int | None = None  # Images left out of the scores, as training has them too.
    fingerprint: str | None = None  # Of all the data.
    closing_bytes: int | None = None  # Weights sent after the last round, to be scored and kept.

    def serialise(self) -> bytes:
        return self.model_dump_json(indent=1, exclude_unset=True).encode()

    @property
    def caveats(self) -> list[str]:
        """What the scores leave out."""
        found = []
        if self.repeats:
            found.append(
                f"The scores leave out {self.repeats:,} images that repeat a training image or "
                "patient."
            )
        if absent := [
            c for c, share in zip(self.classes, self.recall, strict=True) if share is None
        ]:
            found.append(f"The scores cover no image of {listing(absent)}.")
        silent = [site.name for site in self.sites if site.scored_on and site.accuracy is None]
        if silent and self.scored_on == "sites":
            found.append(f"The scores leave out {listing(silent)}, which did not answer.")
        return found

    @property
    def labels(self) -> int:
        return sum(sum(site.labels_by_class) for site in self.sites)


def read_result(folder: Path) -> RunResult:
    path = folder / RESULT
    try:
        return RunResult.model_validate_json(path.read_bytes())
    except OSError as error:
        raise TwopflError(
            f"{folder} holds no finished run. Give a run's folder, or resume it."
        ) from error
    except ValueError as error:
        raise TwopflError(
            f"{path} is damaged, or is from a newer release. "
            "Delete it and resume the run, or upgrade twopfl."
        ) from error


def percent(share: float | None) -> str:
    return "–" if share is None else f"{100 * share:.2f}"
