"""Methods on the same settings, against a reference method, in accuracy and in CPU time."""

import math
from collections.abc import Iterator
from itertools import accumulate
from statistics import mean

from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from twopfl_flwr.report import drawing
from twopfl_flwr.report.drawing import Plot
from twopfl_flwr.report.evidence import Score, difference, over_seeds, score
from twopfl_flwr.report.groups import Families, Group, scored_on
from twopfl_flwr.report.tables import Table

_ROUNDING = 1e-9  # Two means of accuracies that differ by less are equal.
_HEADER = [
    "Setting",
    "Method",
    "Accuracy %",
    "Difference from reference",
    "Seeds paired",
    "CPU seconds",
    "Reference's CPU seconds to match",
    "Share of method's time",
]


def parts(settings: Families) -> Iterator[Plot | Table]:
    compared = {name: family for name, family in settings.items() if len(family) > 1}
    if not compared:
        return
    # A family's first method is the project's default, if that ran.
    rows = [
        [
            name,
            group.method.name,
            str(group.accuracy),
            *_paired(group, family[0]),
            *_times(group, family[0]),
        ]
        for name, family in compared.items()
        for group in family
    ]
    yield Table("comparison", "Methods compared", _HEADER, rows, scored_on(compared))
    if timed := {name: family for name, family in compared.items() if any(map(_curve, family))}:
        yield _plot(timed)


def _paired(group: Group, reference: Group) -> list[str]:
    if group is reference:
        return ["reference", "–"]
    return [str(group.gain_over(reference)), str(len(group.by_seed.keys() & reference.by_seed))]


def _times(group: Group, reference: Group) -> list[str]:
    """Its CPU time, the reference's time to reach its final accuracy, and the ratio of the two."""
    own, other = _curve(group), _curve(reference)
    spent = f"{own[-1][0]:,.1f}" if own else "–"
    if group is reference or not other:
        return [spent, "–", "–"]
    target = group.accuracy
    gaps = [(seconds, difference(accuracy, target)) for seconds, accuracy in other if accuracy]
    ends = [(seconds, gap.interval) for seconds, gap in gaps if gap.interval]
    if not ends or not group.gain_over(reference).interval:
        return [spent, "cannot tell", "–"]
    likely = _first([(seconds, gap.value) for seconds, gap in gaps])
    soonest = _first([(seconds, high) for seconds, (_, high) in ends])
    latest = _first([(seconds, low) for seconds, (low, _) in ends])
    if likely == math.inf:
        is_ahead = soonest == math.inf and group.gain_over(reference).finding == "better"
        return [spent, "never" if is_ahead else "cannot tell", "–"]

    def span(unit: float, form: str) -> str:
        if soonest == latest:
            return f"{likely / unit:{form}}"
        most = "or more" if latest == math.inf else f"to {latest / unit:{form}}"
        return f"{likely / unit:{form}} ({soonest / unit:{form}} {most})"

    if not own:
        return [spent, span(1, ",.1f"), "–"]
    whole = own[-1][0]
    finding = "less" if latest < whole else "more" if soonest > whole else "cannot tell"
    return [spent, span(1, ",.1f"), f"{finding}: {span(whole, '.0%')}"]


def _first(gaps: list[tuple[float, float]]) -> float:
    """The time at which a gap first closes."""
    return next((seconds for seconds, gap in gaps if gap > -_ROUNDING), math.inf)


def _curve(group: Group) -> list[tuple[float, Score | None]]:
    """After each round, the clients' CPU seconds so far and the accuracy, as means over seeds.

    A seed that stopped early keeps its last values. Empty unless every round was timed.
    """
    seeds = []
    for run in group.runs:
        seconds = [record.cpu_seconds for record in run.rounds if record.cpu_seconds is not None]
        if len(seconds) < len(run.rounds) or not any(seconds):
            return []
        seeds.append(list(zip(accumulate(seconds), map(score, run.rounds), strict=True)))
    curve = []
    for index in range(max(map(len, seeds))):
        points = [seed[min(index, len(seed) - 1)] for seed in seeds]
        curve.append((mean(spent for spent, _ in points), over_seeds(one for _, one in points)))
    return curve


def _plot(settings: Families) -> Plot:
    figure, panels = drawing.panel_for_each(settings, 3.6)
    for axes, family in panels:
        for group in family:
            drawing.band(axes, group.method.index, group.method.name, _curve(group))
        axes.set(xlabel="Clients' CPU seconds", ylabel="Accuracy %", xscale="log")
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    drawing.legend_below(figure)
    return Plot("accuracy-by-cpu-time", "Accuracy against CPU time", figure, scored_on(settings))
