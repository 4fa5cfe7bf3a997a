"""The report on many runs."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from statistics import mean

from matplotlib.ticker import NullFormatter, StrMethodFormatter

from twopfl_flwr.report import drawing
from twopfl_flwr.report.drawing import Plot
from twopfl_flwr.report.groups import (
    Group,
    Spread,
    by_setting,
    families,
    labels_needed,
    names,
    over_seeds,
    with_method,
)
from twopfl_flwr.report.page import Page
from twopfl_flwr.report.runs import Run
from twopfl_flwr.report.tables import Table

# Each method keeps its colour in every figure. The poster's table has them in the second order.
_METHODS = ["2pfl", "labels-only", "ideal", "fedavg", "pl-fl", "lpl-fl"]
_COLUMNS = ["ideal", "labels-only", "fedavg", "pl-fl", "lpl-fl", "2pfl"]
_MAX_PANELS = 6
_MARGINS = (0.01, 0.02)
Families = dict[str, list[Group]]


def page(runs: Sequence[Run], problems: list[str]) -> Page:
    groups = by_setting(runs)
    notes = problems + [
        f"{run.folder} is unfinished, and left out." for run in runs if not run.result
    ]
    if not groups:
        return Page("Sweep", "No run has finished yet.", [], notes)
    settings = families(groups, "method.")
    budgets = {
        name: family
        for name, family in families(groups, "method.", "protocol.labels").items()
        if len(with_method(family, "2pfl")) > 1
    }
    if len(settings) > _MAX_PANELS:
        notes.append(f"Figures show at most {_MAX_PANELS} settings; tables have all.")
    parts = [*_price(budgets), _summary(groups), _poster_table(settings), *_poster_plots(settings)]
    return Page("Sweep", _answer(groups, settings, budgets), parts, notes)


def _answer(groups: list[Group], settings: Families, budgets: Families) -> str:
    for name, family in budgets.items():
        if ideal := with_method(family, "ideal"):
            ours, theirs = (_needed(family, m, _MARGINS[0]) for m in ("2pfl", "labels-only"))
            other = f", and labels-only {theirs}" if theirs != "–" else ""
            return (
                f"On {name}, every label gives {_ceiling(ideal):.2%} accuracy. To come within one "
                f"point of that, 2pfl needs {ours} labels{other}."
            )
    gains = [
        100 * (ours.accuracy.mean - base.accuracy.mean)
        for family in settings.values()
        for ours in with_method(family, "2pfl")
        for base in with_method(family, "labels-only")
    ]
    # No setting is called the best: that choice belongs to validation data.
    shown = with_method(groups, "2pfl") or groups
    who = "2pfl" if shown[0].method == "2pfl" else "The runs"
    answer = (
        f"{who} reached {_range([100 * group.accuracy.mean for group in shown], '.2f')}% accuracy."
    )
    if gains:
        answer += f" Unlabelled images added {_range(gains, '+.2f')} points to labels alone."
    return answer


def _range(values: list[float], form: str) -> str:
    return " to ".join(dict.fromkeys(format(value, form) for value in (min(values), max(values))))


def _ceiling(ideal: list[Group]) -> float:
    """Ideal runs at several budgets differ in how images are dealt. They are not averaged."""
    return max(group.accuracy.mean for group in ideal)


def _needed(family: list[Group], method: str, margin: float) -> str:
    points = [(group.labels, group.accuracy.mean) for group in with_method(family, method)]
    ideal = with_method(family, "ideal")
    return labels_needed(points, _ceiling(ideal) - margin) if points and ideal else "–"


def _price(budgets: Families) -> Iterator[Plot | Table]:
    if not budgets:
        return
    shown = list(budgets.items())[:_MAX_PANELS]
    figure, grid = drawing.panels(len(shown), 4, columns=2)
    for axes, (name, family) in zip(grid, shown, strict=True):
        for index, method in enumerate(_METHODS[:2]):
            if own := with_method(family, method):
                axes.errorbar(
                    [group.labels for group in own],
                    [100 * group.accuracy.mean for group in own],
                    [100 * (group.accuracy.deviation or 0) for group in own],
                    label=method,
                    color=drawing.COLOURS[index],
                    marker=drawing.MARKERS[index],
                    capsize=3,
                )
        if ideal := with_method(family, "ideal"):
            axes.axhline(100 * _ceiling(ideal), color=drawing.COLOURS[2], ls="--", label="ideal")
        axes.set(
            title=drawing.wrapped(name, 50), xlabel="Labels", ylabel="Accuracy %", xscale="log"
        )
        ticks = [group.labels for group in with_method(family, "2pfl")]
        axes.set_xticks(ticks[:: len(ticks) // 7 + 1])
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    drawing.legend_below(figure)
    yield Plot("price-of-labelling", "The price of labelling", figure)
    yield Table(
        "labels-needed",
        "Labels needed to come close to ideal",
        ["Setting", "Method", "Within 1 point", "Within 2 points"],
        [
            [name, method, *(_needed(family, method, margin) for margin in _MARGINS)]
            for name, family in budgets.items()
            for method in _METHODS[:2]
        ],
    )


def _summary(groups: list[Group]) -> Table:
    rows = [
        [
            name,
            ", ".join(str(run.settings.seed) for run in group.runs),
            f"{group.labels:,.0f}",
            str(group.accuracy),
            over_seeds(group, lambda result: result.balanced_accuracy),
            over_seeds(group, lambda result: result.val_accuracy),
        ]
        for name, group in zip(names([group.first for group in groups]), groups, strict=True)
    ]
    header = ["Setting", "Seeds", "Labels", "Accuracy", "Balanced", "Validation"]
    return Table("results", "Mean ± standard deviation over seeds, in %", header, rows)


def _poster_table(settings: Families) -> Table:
    columns: dict[str, int] = {}
    cells: dict[tuple[str, str], tuple[str, str, str]] = {}
    for name, family in settings.items():
        for group in family:
            for seeds in zip(*(result.phases for result in group.results), strict=False):
                columns[seeds[0].name] = _position(_COLUMNS, group.method)
                cells[name, seeds[0].name] = (
                    str(Spread.of(phase.accuracy for phase in seeds) or "–"),
                    str(Spread.of(phase.ldr for phase in seeds)),
                    f"{mean(phase.rounds for phase in seeds):.3g}",
                )
    order = sorted(columns, key=columns.__getitem__)
    rows = [
        [name, measure, *(cells.get((name, phase), "–" * 3)[index] for phase in order)]
        for name in settings
        for index, measure in enumerate(("Accuracy %", "LDR %", "Rounds"))
    ]
    return Table("poster", "By method and phase, as on the poster", ["Setting", "", *order], rows)


def _poster_plots(settings: Families) -> Iterator[Plot]:
    shown = list(settings.items())[:_MAX_PANELS]
    figure, grid = drawing.panels(len(shown), 3.2, columns=2)
    for axes, (name, family) in zip(grid, shown, strict=True):
        for group in family:
            by_round = zip_longest(*([r.accuracy for r in run.rounds] for run in group.runs))
            means = [
                (n, spread.mean if spread else None)
                for n, spread in enumerate(map(Spread.of, by_round), 1)
            ]
            drawing.line(axes, _position(_METHODS, group.method), group.method, means)
        drawing.mark_phases(
            axes, (with_method(family, "2pfl") or family)[0].first.rounds, named=False
        )
        axes.set(title=drawing.wrapped(name, 50), ylabel="Accuracy %")
    drawing.legend_below(figure)
    yield Plot("accuracy", "Accuracy by round; dotted lines are phase switches", figure)

    ours = [
        (name, group) for name, family in settings.items() for group in with_method(family, "2pfl")
    ]
    if ours := ours[:_MAX_PANELS]:
        figure, (axes,) = drawing.panels(1, 3.6)
        phases = list(dict.fromkeys(p.name for _, group in ours for p in group.results[0].phases))
        for place, (_, group) in enumerate(ours):
            for seeds in zip(*(result.phases for result in group.results), strict=False):
                index = phases.index(seeds[0].name)
                axes.bar(
                    place + (index - (len(phases) - 1) / 2) * 0.26,
                    100 * mean(phase.pseudo_label_ratio for phase in seeds),
                    0.24,
                    label=seeds[0].name,
                    color=drawing.COLOURS[index],
                    hatch=("", "//", "..")[index],
                    edgecolor="white",
                )
        labels = [drawing.wrapped(name, 110 // len(ours)) for name, _ in ours]
        axes.set_xticks(range(len(ours)), labels, fontsize=8)
        axes.set(ylabel="Pseudo-labelled %", ylim=(0, 100))
        drawing.legend_below(figure)
        yield Plot("pseudo-labels", "Unlabelled images that 2pfl pseudo-labels, by phase", figure)


def _position(order: list[str], method: str) -> int:
    return order.index(method) if method in order else len(order)
