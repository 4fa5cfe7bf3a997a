"""All that leaves a site under differential privacy: clipped sums, with Gaussian noise.

Each is a sum over patients, of the mean of what their images give. Each image's part is clipped,
so adding or removing a patient moves the sum by at most its bound, in Euclidean norm.
"""

import os
from dataclasses import dataclass

import numpy as np

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.data.images import Integers
from twopfl_flwr.privacy.accounting import Part, budget
from twopfl_flwr.statistics import Declared, Floats, Statistic

_UNBOUNDED = 1e11  # A statistic's limit, as noise has none.
_DRAWS = 4


@dataclass(frozen=True)
class Release:
    part: Part
    share: float  # Of that part's budget.
    bound: float = 1


RELEASES = {
    "labels": Release("training", 0.015),
    "unlabelled": Release("training", 0.005),
    "sum": Release("training", 0.1),  # Of features, scaled to a length of at most 1.
    "gradient": Release("training", 0.88, bound=0.25),  # The rounds share this equally.
    "outcomes": Release("scoring", 0.75),  # Wrong and right predictions.
    "hits": Release("scoring", 0.25),  # The same, by class.
}


def allowed(asked: Declared) -> Declared:
    return {
        name: Statistic(shape=one.shape, limit=_UNBOUNDED, signed=True)
        for name, one in asked.items()
        if name in RELEASES
    }


def cost(name: str, settings: Settings) -> float:
    times = sum(settings.rounds) if name == "gradient" else 1
    return budget(settings.privacy) * RELEASES[name].share / times


def spread(name: str, settings: Settings) -> float:
    """The standard deviation of the noise that one site adds."""
    return float(RELEASES[name].bound / np.sqrt(cost(name, settings)))


def clipped_sum(name: str, left: Floats, right: Floats, patients: Integers) -> Floats:
    """Each image gives the outer product of its rows of `left` and `right`."""
    left, right = (np.where(np.isfinite(rows), rows, 0) for rows in (left, right))
    norms = np.linalg.norm(left, axis=1) * np.linalg.norm(right, axis=1)
    _, which, sizes = np.unique(patients, return_inverse=True, return_counts=True)
    bound = RELEASES[name].bound
    return np.asarray((left.T * (bound / norms.clip(bound) / sizes[which])) @ right)


def noise(shape: tuple[int, ...]) -> Floats:
    """Standard normal, from the operating system's secure source.

    Each is a sum of several draws, so that its floating-point value does not give it away (Holohan
    and Braghin, 2021).
    """
    from scipy.special import ndtri

    bits = np.frombuffer(os.urandom(8 * _DRAWS * int(np.prod(shape))), np.uint64) >> 12
    draws = ndtri((bits + 0.5) / 2**52).reshape(_DRAWS, *shape)
    return np.asarray(draws.sum(0) / np.sqrt(_DRAWS))
