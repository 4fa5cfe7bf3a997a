"""95% confidence intervals, from sums that add up over sites.

One patient's images tend to be right or wrong together, so they count for less than as many
patients would. A proportion gets Clopper and Pearson's interval at its effective sample size (Korn
and Graubard, 1998), and combinations of proportions get theirs by MOVER (Zou and Donner, 2008).
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twopfl_flwr.statistics import Floats

if TYPE_CHECKING:
    from twopfl_flwr.data.images import Integers

Interval = tuple[float, float]
MOMENTS = 6
_Z, _TAIL = 1.959964, 0.025
# A few patients cannot show that their images are independent. So the estimate of their
# correlation starts as if this many patients had shown it to be complete.
_PRIOR_PATIENTS = 3


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def interval(self) -> Interval:
        return self.low, self.high


def moments(successes: NDArray[np.bool_], patients: "Integers") -> Floats:
    """All that `proportion` needs. `patients` are numbered from 0, with or without gaps."""
    n = np.bincount(patients).astype(float)
    k = np.bincount(patients, successes, len(n))
    return np.array([np.count_nonzero(n), n.sum(), k.sum(), n @ n, n @ k, k @ k], float)


def moments_limit(images: int) -> float:
    return 3.0 * (images + images**2)


def proportion(moments: Floats) -> Estimate | None:
    from scipy.special import betaincinv

    if not moments[1]:
        return None
    share, size = min(float(moments[2] / moments[1]), 1), effective_size(moments)
    successes, failures = share * size, (1 - share) * size
    return Estimate(
        share,
        float(betaincinv(successes, failures + 1, _TAIL)) if successes else 0.0,
        float(betaincinv(successes + 1, failures, 1 - _TAIL)) if failures else 1.0,
    )


def effective_size(moments: Floats) -> float:
    """How many independent images would tell as much."""
    patients, images, successes, nn, nk, kk = moments.tolist()
    share, others = successes / images, nn / images - 1  # Other images of an image's patient.
    evidence, correlation = min(patients - 1, successes, images - successes), 1.0
    if evidence > 0 and others > 0:
        spread = (kk - 2 * share * nk + share**2 * nn) * patients / (patients - 1)
        seen = np.clip((spread / (images * share * (1 - share)) - 1) / others, 0, 1)
        correlation = (evidence * seen + _PRIOR_PATIENTS) / (evidence + _PRIOR_PATIENTS)
    return float(images / (1 + correlation * max(others, 0)))


def mean_of(parts: Sequence[Estimate], shared: bool = False) -> Estimate:
    """`shared` allows for parts that rest on the same errors, as one error lowers two classes."""
    values, lows, highs = np.array(parts).T

    def margin(gaps: Floats) -> float:
        return float(min(np.sqrt((1 + shared) * gaps @ gaps), gaps.sum()) / len(gaps))

    mean = float(values.mean())
    return Estimate(mean, mean - margin(values - lows), mean + margin(highs - values))


def difference(first: Estimate, second: Estimate, correlation: float = 0) -> Estimate:
    """Two scores on the same images are in truth correlated, so the default errs on the wide."""

    def margin(one: float, other: float) -> float:
        return float(np.sqrt(one**2 + other**2 - 2 * correlation * one * other))

    gap = first.value - second.value
    return Estimate(
        gap,
        gap - margin(first.value - first.low, second.high - second.value),
        gap + margin(first.high - first.value, second.value - second.low),
    )


def paired_difference(gained: Floats, lost: Floats) -> Estimate | None:
    """From the moments of the images that only the first model has right, and only the second."""
    gain, loss = proportion(gained), proportion(lost)
    if not (gain and loss):
        return None
    odds = gain.value * loss.value / max((1 - gain.value) * (1 - loss.value), 1e-12)
    return difference(gain, loss, -(min(odds, 1) ** 0.5))


def area_spread(members: "Integers", others: "Integers") -> Floats:
    """What `area` needs of one site. Each argument holds the patient of each of those images."""
    if not (len(members) and len(others)):
        return np.zeros(2)
    m, n = (len(own) ** 2 / np.square(np.bincount(own)).sum() for own in (members, others))
    scale = (len(members) * len(others)) ** 2 / (m * n)
    return np.array([scale, scale * ((m + n) / 2 - 1)])


def area(pairs: Floats, spread: Floats) -> Estimate | None:
    """The AUC of pairs ranked wrongly, tied and rightly, with Newcombe's (2006) score interval."""
    if not (count := pairs.sum()):
        return None
    value = float(pairs @ [0, 0.5, 1] / count)
    truths = np.linspace(0, 1, 10_001)
    shapes = (1 - truths) / (2 - truths) + truths / (1 + truths)
    variances = truths * (1 - truths) * (spread[0] + spread[1] * shapes) / count**2
    kept = np.append(truths[np.square(truths - value) <= _Z**2 * variances], value)
    return Estimate(value, float(kept.min()), float(kept.max()))


def calibration_error(counts: Floats, promised: Floats, design_effect: float) -> Estimate:
    """`counts` are wrong and right predictions by bin, and `promised` the summed confidences.

    Noise in each bin adds to the error, so the interval allows for all of that noise either way.
    """
    images = counts.sum(1)
    value = float(np.abs(counts[:, 1] - promised).sum() / images.sum())
    accuracy = (counts[:, 1] + 1) / (images + 2)
    noise = np.sqrt(design_effect * images * accuracy * (1 - accuracy)) / images.sum()
    margin = float(np.sqrt(2 / np.pi) * noise.sum() + _Z * np.sqrt((1 - 2 / np.pi) * noise @ noise))
    return Estimate(value, max(value - margin, 0), min(value + margin, 1))
