"""Gathers a sweep's runs by setting. Only runs that differ in nothing but the seed are averaged."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from twopfl_flwr.config.compose import CONF_DIR
from twopfl_flwr.config.schema import MethodSettings
from twopfl_flwr.errors import listing
from twopfl_flwr.outcomes import PhaseResult, RunResult
from twopfl_flwr.report import evidence
from twopfl_flwr.report.evidence import Gain, Score
from twopfl_flwr.report.naming import method_names, numbered, setting_names
from twopfl_flwr.report.runs import Run, gather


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


@dataclass(frozen=True, order=True)
class Method:
    """A method as one page shows it."""

    index: int  # Its place in the page's order, which also picks its colour and marker.
    name: str  # No other method on the page has it.
    settings: MethodSettings = field(compare=False)

    @property
    def is_semi_supervised(self) -> bool:
        return self.settings.uses_unlabelled and not self.settings.reveal_labels


@dataclass(frozen=True)
class Group:
    """The scored runs of one method on one setting, one for each seed."""

    method: Method
    runs: list[Run]

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def identity(self) -> dict[str, Any]:
        return self.first.without("seed", "method.") | {"method": self.method.name}

    @property
    def results(self) -> list[RunResult]:
        return [run.result for run in self.runs if run.result]

    @property
    def by_seed(self) -> dict[int, RunResult]:
        return {run.settings.seed: run.result for run in self.runs if run.result}

    @property
    def accuracy(self) -> Score:
        return self.score("accuracy") or Score(math.nan, None)

    @property
    def coverage(self) -> str:
        return evidence.coverage(self.results)

    def score(self, name: str) -> Score | None:
        return evidence.over_seeds(evidence.score(result, name) for result in self.results)

    def gain_over(self, other: "Group") -> Gain:
        return evidence.gain(self.by_seed, other.by_seed)

    @property
    def labels(self) -> float:
        return statistics.mean(result.labels for result in self.results)

    @property
    def phases(self) -> dict[str, list[PhaseResult]]:
        """By the name of a phase, its result at each seed."""
        found = defaultdict(list)
        for result in self.results:
            names = numbered(phase.name for phase in result.phases)
            for name, phase in zip(names, result.phases, strict=True):
                found[name].append(phase)
        return found


Families = dict[str, list[Group]]


def by_setting(runs: Sequence[Run]) -> list[Group]:
    """Sorted by setting, then by method. A seed that was run twice counts once."""
    default = default_method()
    finished = [run for run in runs if run.is_scored]
    finished.sort(key=lambda run: _method_order(run, default))
    seeds = [
        sorted({run.settings.seed: run for run in same}.values(), key=lambda run: run.settings.seed)
        for same in gather(finished, lambda run: run.same_but_for("seed")).values()
    ]
    names = method_names([own[0] for own in seeds])
    places = {name: place for place, name in enumerate(dict.fromkeys(names))}
    groups = [
        Group(Method(places[name], name, own[0].settings.method), own)
        for name, own in zip(names, seeds, strict=True)
    ]
    return sorted(groups, key=lambda group: _order(group.first.without("seed", "method.")))


def default_method() -> str:
    defaults = yaml.safe_load((CONF_DIR / "config.yaml").read_bytes())["defaults"]
    return next(str(one["method"]) for one in defaults if isinstance(one, dict) and "method" in one)


def families(groups: Sequence[Group], *differing: str) -> Families:
    """Groups that differ only in method and the `differing` settings, named by what they share."""
    ignored = ("seed", "method.", *differing)
    found = gather(groups, lambda group: group.first.same_but_for(*ignored)).values()
    names = setting_names([family[0].first.without(*ignored) for family in found])
    return dict(zip(names, found, strict=True))


def by_method(groups: Iterable[Group]) -> dict[Method, list[Group]]:
    """In the page's order of methods."""
    return gather(sorted(groups, key=lambda group: group.method), lambda group: group.method)


def scored_on(settings: Families) -> str:
    """What each setting's scores cover, as a note on a table or figure."""
    covers = {
        name: evidence.coverage([result for group in family for result in group.results])
        for name, family in settings.items()
    }
    found = gather(covers, covers.__getitem__)
    if len(found) == 1:
        return f"Scored on {next(iter(found))}."
    return f"Scored on {'; '.join(f'{one} ({listing(names)})' for one, names in found.items())}."


def mean_and_deviation(values: Iterable[float | None]) -> str:
    return str(Spread.of(values) or "–")


def _method_order(run: Run, default: str) -> tuple[object, ...]:
    """The default, other methods that use unlabelled images, the baselines, then the ceiling."""
    method = run.settings.method
    roles = (method.reveal_labels, not method.uses_unlabelled, not method.is_labels_only)
    return (method.name != default, *roles, method.label, _order(run.section("method.")))


def _order(settings: Mapping[str, Any]) -> list[tuple[float, str]]:
    """A sort key that compares numbers by size, and anything else as text."""
    return [
        (value, "") if isinstance(value, int | float) else (-math.inf, str(value))
        for value in settings.values()
    ]
