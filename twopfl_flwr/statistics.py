"""Statistics: arrays that are declared before a client sends them, and add up over clients.

Checking, sending and summing them needs no knowledge of what they count.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from twopfl_flwr.config.schema import Count, Frozen

if TYPE_CHECKING:  # Reports need this file, and Flower is slow to import.
    from flwr.app import MetricRecord

Floats = NDArray[np.float64]
Statistics = dict[str, Floats]
_POSITIONS = " at"
# What is summed is rounded to multiples of one over this. The sums are then exact, and so are the
# same in any order, and with or without masks.
SCALE = 2.0**24


class Statistic(Frozen):
    shape: tuple[Count, ...] = ()
    limit: float  # On the sum of its absolute values, at one client. At 0, it is not asked for.
    signed: bool = False  # Whether values may be negative.
    exact: bool = False  # Whether they are whole numbers that add up to the limit.
    everyone: bool = False  # Whether clients that sit the round out are asked for it too.


Declared = dict[str, Statistic]


def checked(values: Mapping[str, ArrayLike], declared: Declared) -> Statistics:
    """Raises a ValueError that names the first array which is not as declared."""
    arrays = {name: np.asarray(value, np.float64) for name, value in values.items()}
    for name, array in arrays.items():
        if not (statistic := declared.get(name)):
            if array.any():
                raise ValueError(f"{name} was not declared")
        elif array.shape != statistic.shape:
            raise ValueError(f"{name} has the shape {array.shape}, not {statistic.shape}")
        elif not np.abs(array).sum() <= statistic.limit * (1 + 1e-6):  # NaN fails too.
            raise ValueError(f"{name} is not within its limit of {statistic.limit:g}")
        elif not statistic.signed and (array < 0).any():
            raise ValueError(f"{name} is negative, and was not declared signed")
        elif statistic.exact and (array.sum() != statistic.limit or (array % 1).any()):
            raise ValueError(f"{name} is not whole numbers that add up to {statistic.limit:g}")
    return {name: array for name, array in arrays.items() if name in declared}


def rounded(values: Floats) -> Floats:
    return np.asarray(np.rint(values * SCALE) / SCALE)


def pack(statistics: Statistics) -> "MetricRecord":
    """Zeros are left out, as a confusion matrix of many classes holds little else."""
    from flwr.app import MetricRecord

    record = MetricRecord()
    for name, array in statistics.items():
        positions = np.flatnonzero(array)
        if len(positions):
            record[name] = array.ravel()[positions].tolist()
            record[name + _POSITIONS] = positions.tolist()
    return record


def unpack(record: "MetricRecord", declared: Declared) -> Statistics:
    """An array that was declared and not sent is zero."""
    if record.keys() - {key for name in declared for key in (name, name + _POSITIONS)}:
        raise ValueError("it holds what was not declared")
    arrays = zeros(declared)
    for name in declared.keys() & record.keys():
        arrays[name].put(record[name + _POSITIONS], record[name])  # type: ignore[arg-type]
    return checked(arrays, declared)


def zeros(declared: Declared) -> Statistics:
    return {name: np.zeros(statistic.shape) for name, statistic in declared.items()}


def add(totals: Statistics, statistics: Statistics) -> None:
    for name, array in statistics.items():
        totals[name] += array
