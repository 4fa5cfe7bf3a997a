"""Methods on the same settings, against a reference method, in accuracy and in CPU time."""

from collections.abc import Iterator
from itertools import accumulate
from statistics import mean

from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from twopfl_flwr.report import drawing
from twopfl_flwr.report.drawing import Plot
from twopfl_flwr.report.groups import Families, Group, Spread
from twopfl_flwr.report.tables import Table

_ROUNDING = 1e-9  # Two means of accuracies that differ by less are equal.
_HEADER = [
    "Setting",
    "Method",
    "Accuracy %",
    "Difference from reference",
    "Seeds ahead",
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
    yield Table("comparison", "Methods compared", _HEADER, rows)
    if timed := {name: family for name, family in compared.items() if any(map(_curve, family))}:
        yield _plot(timed)


def _paired(group: Group, reference: Group) -> list[str]:
    """The difference in accuracy at the seeds that both have, and at how many it is positive."""
    if group is reference:
        return ["reference", "–"]
    own, other = (
        {run.settings.seed: run.result.accuracy for run in side.runs if run.result}
        for side in (group, reference)
    )
    gaps = [own[seed] - other[seed] for seed in own if seed in other]
    if not (spread := Spread.of(gaps)):
        return ["–", "–"]
    ahead = sum(gap > 0 for gap in gaps)
    return [f"{'+' if spread.mean >= 0 else ''}{spread}", f"{ahead} of {len(gaps)}"]


def _times(group: Group, reference: Group) -> list[str]:
    """Its CPU time, the reference's time to reach its final accuracy, and the ratio of the two."""
    own, other = _curve(group), _curve(reference)
    spent = f"{own[-1][0]:,.1f}" if own else "–"
    if group is reference or not other:
        return [spent, "–", "–"]
    for seconds, accuracy in other:
        if accuracy is not None and accuracy > group.accuracy.mean - _ROUNDING:
            return [spent, f"{seconds:,.1f}", f"{seconds / own[-1][0]:.1%}" if own else "–"]
    return [spent, "never", "–"]


def _curve(group: Group) -> list[tuple[float, float | None]]:
    """After each round, the clients' CPU seconds so far and the accuracy, as means over seeds.

    A seed that stopped early keeps its last values. Empty unless every round was timed.
    """
    seeds = []
    for run in group.runs:
        seconds = [record.cpu_seconds for record in run.rounds if record.cpu_seconds is not None]
        if len(seconds) < len(run.rounds) or not any(seconds):
            return []
        seeds.append(list(zip(accumulate(seconds), (r.accuracy for r in run.rounds), strict=True)))
    curve = []
    for index in range(max(map(len, seeds))):
        points = [seed[min(index, len(seed) - 1)] for seed in seeds]
        accuracy = Spread.of(accuracy for _, accuracy in points)
        curve.append((mean(spent for spent, _ in points), accuracy.mean if accuracy else None))
    return curve


def _plot(settings: Families) -> Plot:
    figure, panels = drawing.panel_for_each(settings, 3.6)
    for axes, family in panels:
        for group in family:
            drawing.line(axes, group.method.index, group.method.name, _curve(group))
        axes.set(xlabel="Clients' CPU seconds", ylabel="Accuracy %", xscale="log")
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    drawing.legend_below(figure)
    return Plot("accuracy-by-cpu-time", "Accuracy against CPU time", figure)
