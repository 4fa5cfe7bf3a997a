"""Undoes a scanner's brightness, contrast, gamma and colour cast, with a curve for each channel.

Matching histograms outright would amplify noise, and would take a class mix for a look. So the
curve has three parameters, and is used only where it explains what no class mix does.
"""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from twopfl_flwr.adaptation.class_mix import ClassMix
from twopfl_flwr.config.schema import Frozen
from twopfl_flwr.data.images import Images
from twopfl_flwr.statistics import Floats

LEVELS = 256
_SIDE = 64  # Histograms count a grid of about this many pixels a side.
_QUANTILES = (np.arange(100) + 0.5) / 100
_BEYOND_CHANCE, _EXPLAINED = 4, 0.95
_RIDGE = 0.02
# A few new images should not move the curve, as all the site's features would be computed again.
_STEPS = np.array([1 / 64, 1 / 24, 1 / 24])


class Curve(Frozen):
    black: Annotated[float, Field(ge=-10, le=10)]
    gain: Annotated[float, Field(gt=0, le=1e6)]
    gamma: Annotated[float, Field(gt=0, le=1e6)]

    def __call__(self, values: Floats) -> Floats:
        return np.asarray(((values - self.black) * self.gain).clip(0, 1) ** self.gamma)


def table(curves: tuple[Curve, ...]) -> NDArray[np.uint8]:
    """For each channel, what each level becomes."""
    levels = np.linspace(0, 1, LEVELS)
    return np.asarray(np.rint([curve(levels) * (LEVELS - 1) for curve in curves]), np.uint8)


def distributions(images: Images) -> Iterator[Floats]:
    """In chunks, a row for each image: the cumulative histograms of its channels, end to end."""
    height, width, channels = images.shape
    grid = np.s_[:, :: max(1, height // _SIDE), :: max(1, width // _SIDE)]
    offsets = np.arange(channels) * LEVELS
    for chunk in images.chunks():
        counts = [
            np.bincount((one + offsets).ravel(), None, channels * LEVELS) for one in chunk[grid]
        ]
        totals = np.reshape(counts, (len(chunk), channels, LEVELS)).cumsum(2)
        yield (totals / totals[..., -1:]).reshape(len(chunk), -1)


def fit(images: Images, labelled: ClassMix) -> tuple[Curve, ...] | None:
    """The curves that make `images` look like the labelled ones, if they need any and any do."""
    own = _mean_distribution(images)
    before, chance = labelled.unexplained(own, len(images))
    if before <= _BEYOND_CHANCE * chance:
        return None
    wanted = labelled.shares @ labelled.means
    curves = tuple(map(_match, own.reshape(-1, LEVELS), wanted.reshape(-1, LEVELS)))
    corrected = _mean_distribution(images.with_levels(table(curves)))
    after, _ = labelled.unexplained(corrected, len(images))
    return curves if after < max((1 - _EXPLAINED) * before, _BEYOND_CHANCE / 2 * chance) else None


def _mean_distribution(images: Images) -> Floats:
    return np.asarray(np.concatenate(list(distributions(images))).mean(0))


def _match(own: Floats, wanted: Floats) -> Curve:
    """By least squares on the quantiles of two cumulative histograms."""
    from scipy.optimize import least_squares

    source, target = (np.searchsorted(one, _QUANTILES) / (LEVELS - 1) for one in (own, wanted))

    def curve(point: Floats) -> Curve:
        return Curve(black=point[0], gain=np.exp(point[1]), gamma=np.exp(point[2]))

    def errors(point: Floats) -> Floats:
        return np.concatenate([curve(point)(source) - target, _RIDGE * point])

    best = least_squares(errors, np.zeros(3), bounds=([-1, -3, -3], [1, 3, 3])).x
    return curve(np.rint(best / _STEPS) * _STEPS)
