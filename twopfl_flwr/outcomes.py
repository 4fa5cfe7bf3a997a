"""What rounds.jsonl and result.json hold. Reports read them without importing PyTorch."""

import itertools
from pathlib import Path
from typing import Literal

from pydantic import Field

from twopfl_flwr.config.schema import ClientType, Frozen
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.evaluation.decision import Decision
from twopfl_flwr.evaluation.intervals import Interval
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
    accuracy_interval: Interval | None = None


class PhaseResult(PhaseRecord):
    accuracy: float | None
    accuracy_interval: Interval | None = None


class ClassScores(Frozen):
    """Of one class against the rest. A score is None if no image bears on it."""

    name: str
    images: int
    sensitivity: float | None
    sensitivity_interval: Interval | None
    specificity: float | None
    specificity_interval: Interval | None
    ppv: float | None
    ppv_interval: Interval | None
    npv: float | None
    npv_interval: Interval | None
    auc: float | None
    auc_interval: Interval | None
    roc: list[tuple[float, float]]  # Rates of false and of true positives.


class Comparison(Frozen):
    """A site's accuracy under two other ways to train, and the run's paired gain over each."""

    labels_only: float | None
    labels_only_interval: Interval | None
    gain_over_labels_only: float | None
    gain_over_labels_only_interval: Interval | None
    alone: float | None  # None at a site that has no labels to train on.
    alone_interval: Interval | None
    gain_over_alone: float | None
    gain_over_alone_interval: Interval | None


class SiteResult(Frozen):
    name: str
    type: ClientType | None  # None under differential privacy.
    # Both are None if the site's counts were masked.
    labels_by_class: list[int] | None
    unlabelled: int | None
    scored_on: int
    accuracy: float | None  # None is "not measured".
    # Format 1 has none of these.
    accuracy_interval: Interval | None = None
    balanced_accuracy: float | None = None
    balanced_accuracy_interval: Interval | None = None
    by_class: list[ClassScores] = Field(default=[])  # Under dataset=sites.
    comparison: Comparison | None = None
    warnings: list[str] = Field(default=[])


class Calibration(Frozen):
    """By equal step of confidence."""

    images: list[int]
    correct: list[int]
    promised: list[float]


class Scores(Frozen):
    """What `twopfl evaluate` writes. Intervals are of 95%, and format 1 has none."""

    accuracy: float | None  # None only if privacy noise has drowned every site's counts.
    accuracy_interval: Interval | None = None
    balanced_accuracy: float | None
    balanced_accuracy_interval: Interval | None = None
    macro_f1: float | None  # Under differential privacy, sites give only the first two.
    macro_f1_interval: Interval | None = None
    auc: float | None
    auc_interval: Interval | None = None
    calibration_error: float | None
    calibration_error_interval: Interval | None = None
    images: int | None = None
    patients: int | None = None  # An image without a patient counts as one.
    warnings: list[str] = Field(default=[])
    decision: Decision = Decision()
    classes: list[str]
    recall: list[float | None]  # By class; None for one that does not occur.
    by_class: list[ClassScores] = Field(default=[])
    confusion: list[list[int]]  # By true class, then by predicted class.
    calibration: Calibration | None

    def serialise(self) -> bytes:
        return self.model_dump_json(indent=1, exclude_unset=True).encode()

    @property
    def summary(self) -> str:
        images = self.images or sum(map(sum, self.confusion))
        patients = f" of {self.patients:,} patients" if 0 < (self.patients or 0) < images else ""
        low, high = self.accuracy_interval or (None, None)
        interval = "" if low is None else f" (95% interval {low:.1%} to {high:.1%})"
        return f"{self.accuracy:.2%}{interval} on {images:,} image{'s' * (images != 1)}{patients}"


class PrivacyResult(Frozen):
    secure_aggregation: bool = False
    epsilon: float | None = None  # Spent, by each site.
    delta: float | None = None
    rounds_with_few_contributors: list[int] = Field(default=[])  # Under three, so masks hid little.
    notes: list[str] = Field(default=[])

    @property
    def sentences(self) -> list[str]:
        found = []
        if self.secure_aggregation:
            found.append("Updates and training counts were summed by secure aggregation.")
        if few := self.rounds_with_few_contributors:
            rounds = f"round{'s' * (len(few) > 1)} {_ranges(few)}"
            found.append(f"Masks hid little in {rounds}, with fewer than three contributors.")
        if self.epsilon is not None:
            found.append(f"Each site spent at most ε = {self.epsilon:g}, at δ = {self.delta:g}.")
        return found + self.notes


class RunResult(Scores):
    format: int
    scored_on: Literal["test set", "sites"]
    val_accuracy: float | None
    seconds: float
    images_trained: int
    phases: list[PhaseResult]
    sites: list[SiteResult]
    missing: list[str]  # Sites that did not get the final model.
    timing: dict[str, float]
    environment: dict[str, str]  # Package versions and hardware, where the server ran.
    # Format 1 has none of these.
    val_accuracy_interval: Interval | None = None
    measured_at: list[str] = Field(default=[])  # The sites that the scores cover.
    not_measured: list[str] = Field(default=[])  # Under dataset=sites, those with no score.
    labels_by_class: list[int] | None = None  # Of all sites, as is the next.
    unlabelled: int | None = None
    repeats: int | None = None  # Images left out of the scores, as training has them too.
    fingerprint: str | None = None  # Of all the data.
    closing_bytes: int | None = None  # Weights sent after the last round, to be scored and kept.
    privacy: PrivacyResult = PrivacyResult()

    @property
    def headline(self) -> str:
        """How good, how sure, and where."""
        if self.accuracy is None:
            return "The model was not measured at any site, so nothing here says how good it is."
        where = "in the test set" if self.scored_on == "test set" else "that the sites kept aside"
        if self.measured_at:
            where = f"at {listing(self.measured_at)}"
        elsewhere = f" Not measured at {listing(self.not_measured)}." if self.not_measured else ""
        return f"Accuracy {self.summary} {where}.{elsewhere}"

    @property
    def caveats(self) -> list[str]:
        """What the scores leave out."""
        found = []
        if self.repeats:
            found.append(
                f"The scores leave out {self.repeats:,} images that repeat a training image or "
                "patient."
            )
        absent = [c for c, share in zip(self.classes, self.recall, strict=True) if share is None]
        if absent and self.accuracy is not None:
            found.append(f"The scores cover no image of {listing(absent)}.")
        silent = [site.name for site in self.sites if site.scored_on and site.accuracy is None]
        if silent and self.scored_on == "sites":
            found.append(f"The scores leave out {listing(silent)}, which did not answer.")
        return found

    @property
    def labels(self) -> int:
        by_site = (sum(site.labels_by_class or ()) for site in self.sites)
        return sum(self.labels_by_class or by_site)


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


def check_replaceable(path: Path) -> None:
    """Refuse to overwrite anything but earlier `Scores`: not labels, nor a run's result."""
    try:
        if path.exists() and (content := path.read_bytes()):
            Scores.model_validate_json(content)
    except (OSError, ValueError) as error:
        raise TwopflError(
            f"{path} exists, and does not hold scores of `twopfl evaluate`. Choose another name."
        ) from error


def _ranges(numbers: list[int]) -> str:
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return listing(f"{span[0]}–{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def percent(share: float | None) -> str:
    return "–" if share is None else f"{100 * share:.2f}"


def with_interval(share: float | None, interval: Interval | None) -> str:
    """In per cent, as in 83.1 (80.2–85.8)."""
    if share is None or interval is None:
        return "–" if share is None else f"{100 * share:.1f}"
    return f"{100 * share:.1f} ({100 * interval[0]:.1f}–{100 * interval[1]:.1f})"


def verdict(gain: float | None, interval: Interval | None) -> str:
    """A difference is claimed only if its interval excludes zero."""
    if gain is None or interval is None:
        return "–"
    low, high = interval
    finding = "better" if low > 0 else "worse" if high < 0 else "cannot tell"
    return f"{finding}: {100 * gain:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
