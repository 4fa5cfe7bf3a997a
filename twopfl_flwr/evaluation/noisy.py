"""Scores from counts that carry Gaussian noise. The intervals allow for it."""

from collections.abc import Sequence

import numpy as np

from twopfl_flwr.evaluation import intervals
from twopfl_flwr.evaluation.intervals import Estimate
from twopfl_flwr.evaluation.scoring import fields
from twopfl_flwr.outcomes import Scores
from twopfl_flwr.statistics import Floats

_Z = 1.959964
_TRUTHS = np.linspace(0, 1, 2001)
_CLASS_SPREAD = 0.15  # How far a class's sensitivity is expected to lie from the accuracy.


def proportion(counts: Floats, noise: float) -> Estimate:
    """Of wrong and right predictions, with a score interval."""
    wrong, right = counts
    images, truths = max(wrong + right, 0), _TRUTHS
    variances = images * truths * (1 - truths) + noise**2 * (truths**2 + (1 - truths) ** 2)
    value = float(np.clip(right / max(images, 1), 0, 1))
    kept = truths[np.square(right * (1 - truths) - wrong * truths) <= _Z**2 * variances]
    # Noise can give counts that no truth explains, and they must not narrow the interval.
    margin = _Z * noise / max(images, 1)
    low, high = kept.min(initial=max(value - margin, 0)), kept.max(initial=value)
    return Estimate(value, float(low), float(high))


def is_measured(outcomes: Floats, noise: float) -> bool:
    """Whether they are too many to be noise alone."""
    return bool(outcomes.sum() > 3 * np.sqrt(2) * noise)


def scores(
    outcomes: Floats, hits: Floats, noises: tuple[float, float], classes: Sequence[str]
) -> Scores:
    """`noises` are the standard deviations in each of `outcomes` and of `hits`."""
    accuracy, noise = proportion(outcomes, noises[0]), noises[1]
    recalls: list[Estimate | None] = []
    for counts in hits:
        own, images = proportion(counts, noise), counts.sum()
        # A small class's own figure is mostly noise, so it leans on the accuracy.
        trust = (share := (_CLASS_SPREAD * images) ** 2) / (share + noise**2)
        value = accuracy.value + trust * (counts[1] / max(images, 1) - accuracy.value)
        recalls.append(own._replace(value=value) if images > noise else None)
    known = list(filter(None, recalls))
    mean = float(np.clip(np.mean([one.value for one in known] or [accuracy.value]), 0, 1))
    bounded = [one._replace(value=float(np.clip(one.value, one.low, one.high))) for one in known]
    span = intervals.mean_of(bounded) if known else Estimate(mean, 0, 1)
    return Scores(
        **fields(
            accuracy=accuracy,
            balanced_accuracy=Estimate(mean, min(span.low, mean), max(span.high, mean)),
            macro_f1=None,
            auc=None,
            calibration_error=None,
        ),
        images=max(round(outcomes.sum()), 1),
        classes=list(classes),
        recall=[one and float(np.clip(one.value, 0, 1)) for one in recalls],
        confusion=[],
        calibration=None,
    )


def unmeasured(classes: Sequence[str]) -> Scores:
    names = ("accuracy", "balanced_accuracy", "macro_f1", "auc", "calibration_error")
    return Scores(
        **fields(**dict.fromkeys(names)),
        classes=list(classes),
        recall=[None] * len(classes),
        confusion=[],
        calibration=None,
    )
