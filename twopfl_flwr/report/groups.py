"""Gathers a sweep's runs by setting. Only runs that differ in nothing but the seed are averaged."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from twopfl_flwr.outcomes import RunResult
from twopfl_flwr.report.runs import Run

# Names come first, as the keys under one then need no mention.
_NAMES = {
    "dataset.source": "dataset",
    "dataset.name": "dataset.name",
    "protocol.name": "protocol",
    "method.name": "method",
    "recipe.name": "recipe",
    "model.name": "model",
    "threshold.value": "threshold.value",
    "threshold.schedule": "threshold.schedule",
}


@dataclass(frozen=True)
class Spread:
    mean: float
    deviation: float | None

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Spread | None":
        known = [value for value in values if value is not None]
        if not known:
            return None
        return cls(statistics.mean(known), statistics.stdev(known) if len(known) > 1 else None)

    def __str__(self) -> str:
        spread = "" if self.deviation is None else f" ± {100 * self.deviation:.2f}"
        return f"{100 * self.mean:.2f}{spread}"


@dataclass(frozen=True)
class Group:
    runs: list[Run]  # Finished, and one a seed.

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def method(self) -> str:
        return self.first.settings.method.name

    @property
    def results(self) -> list[RunResult]:
        return [run.result for run in self.runs if run.result]

    @property
    def accuracy(self) -> Spread:
        return Spread.of(result.accuracy for result in self.results) or Spread(math.nan, None)

    @property
    def labels(self) -> float:
        return statistics.mean(result.labels for result in self.results)


def by_setting(runs: Sequence[Run]) -> list[Group]:
    """A seed that was run twice counts once."""
    seeds: dict[str, dict[int, Run]] = defaultdict(dict)
    for run in runs:
        if run.result:
            seeds[run.same_but_for("seed")][run.settings.seed] = run
    groups = [Group([found[seed] for seed in sorted(found)]) for found in seeds.values()]
    return sorted(
        groups, key=lambda group: [_order(value) for value in group.first.identity.values()]
    )


def families(groups: Sequence[Group], *differing: str) -> dict[str, list[Group]]:
    """Groups that share all but the `differing` settings, by a name that tells them apart."""
    members: dict[str, list[Group]] = defaultdict(list)
    for group in groups:
        members[group.first.same_but_for("seed", *differing)].append(group)
    found = list(members.values())
    return dict(zip(names([family[0].first for family in found], *differing), found, strict=True))


def names(runs: Sequence[Run], *ignored: str) -> list[str]:
    """For each run, as few settings as tell it from the others."""
    keys = dict.fromkeys([*_NAMES, *(key for run in runs for key in run.identity)])
    words: list[tuple[str, ...]] = [()] * len(runs)
    for key in (key for key in keys if not key.startswith(("seed", *ignored))):
        values = [run.identity.get(key) for run in runs]
        if len(set(zip(words, map(repr, values), strict=True))) > len(set(words)):
            name = _NAMES.get(key, key)
            words = [
                (*own, f"{name}={value}".removesuffix(".0"))
                for own, value in zip(words, values, strict=True)
            ]
    return [
        " ".join(own) or run.settings.dataset.source for own, run in zip(words, runs, strict=True)
    ]


def with_method(groups: Iterable[Group], method: str) -> list[Group]:
    return sorted((group for group in groups if group.method == method), key=lambda g: g.labels)


def labels_needed(points: Sequence[tuple[float, float]], target: float) -> str:
    """Where accuracy reaches `target` for good, between budgets on a logarithmic scale."""
    if points[-1][1] < target:
        return f"over {points[-1][0]:,.0f}"
    for (fewer, below), (more, above) in reversed(list(pairwise(points))):
        if below < target:
            return f"about {fewer * (more / fewer) ** ((target - below) / (above - below)):,.0f}"
    return f"{points[0][0]:,.0f} or fewer"


def over_seeds(group: Group, measure: Callable[[RunResult], float | None]) -> str:
    return str(Spread.of(map(measure, group.results)) or "–")


def _order(value: object) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (-math.inf, str(value))
