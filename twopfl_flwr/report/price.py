"""The price of labelling: how many labels each method needs to come close to the ceiling."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from matplotlib.ticker import NullFormatter, StrMethodFormatter

from twopfl_flwr.report import drawing
from twopfl_flwr.report.drawing import Plot
from twopfl_flwr.report.groups import Families, Group, Method, by_method, families, scored_on
from twopfl_flwr.report.tables import Table

_MARGINS = (0.01, 0.02)


def budget_sweeps(groups: Sequence[Group]) -> Families:
    """The settings on which a semi-supervised method ran at several label budgets."""
    return {
        name: family
        for name, family in families(groups, "protocol.labels").items()
        if any(
            method.is_semi_supervised and len(own) > 1 for method, own in _curves(family).items()
        )
    }


def answer(budgets: Families) -> str | None:
    for name, family in budgets.items():
        if ceiling := _ceiling(family):
            needs = (
                f"{method.name}, {_needed(own, ceiling, _MARGINS[0])}"
                for method, own in _curves(family).items()
            )
            return (
                f"On {name}, every label gives {ceiling.accuracy.in_words} accuracy on "
                f"{ceiling.coverage}. Labels needed to come within one point of that: "
                f"{'; '.join(needs)}."
            )
    return None


def parts(budgets: Families) -> Iterator[Plot | Table]:
    if not budgets:
        return
    yield _plot(budgets)
    ceilings = {name: _ceiling(family) for name, family in budgets.items()}
    target = next((group.method.name for group in ceilings.values() if group), "the ceiling")
    yield Table(
        "labels-needed",
        f"Labels needed to come close to {target}",
        ["Setting", "Method", "Within 1 point", "Within 2 points"],
        [
            [name, method.name, *(_needed(own, ceilings[name], margin) for margin in _MARGINS)]
            for name, family in budgets.items()
            for method, own in _curves(family).items()
        ],
        scored_on(budgets),
    )


def labels_needed(points: Sequence[tuple[float, float]], target: float) -> str:
    """Where accuracy reaches `target` and stays above it, interpolated on a logarithmic scale."""
    if points[-1][1] < target:
        return f"over {points[-1][0]:,.0f}"
    for (fewer, below), (more, above) in reversed(list(pairwise(points))):
        if below < target:
            step = (target - below) / (above - below)
            return f"about {max(fewer, 1) ** (1 - step) * more**step:,.0f}"
    return f"{points[0][0]:,.0f} or fewer"


def _curves(family: list[Group]) -> dict[Method, list[Group]]:
    """For each semi-supervised method and the baseline, its groups from fewest labels to most."""
    return by_method(
        group
        for group in sorted(family, key=lambda group: group.labels)
        if group.method.is_semi_supervised or group.method.settings.is_labels_only
    )


def _ceiling(family: list[Group]) -> Group | None:
    """The best group that saw every label. Each budget splits the images among clients anew."""
    revealed = (group for group in family if group.method.settings.reveal_labels)
    return max(revealed, key=lambda group: group.accuracy.value, default=None)


def _needed(curve: list[Group], ceiling: Group | None, margin: float) -> str:
    """With the range that the ends of each budget's interval give."""
    if not ceiling:
        return "–"
    gaps = [(group.labels, group.gain_over(ceiling)) for group in curve]
    likely = labels_needed([(labels, gap.value) for labels, gap in gaps], -margin)
    ends = [(labels, gap.interval) for labels, gap in gaps if gap.interval]
    if len(ends) < len(gaps):
        return "cannot tell"
    fewest = labels_needed([(labels, high) for labels, (_, high) in ends], -margin)
    most = labels_needed([(labels, low) for labels, (low, _) in ends], -margin)
    if fewest.endswith("or fewer") and most.startswith("over"):
        return "cannot tell"
    if fewest == most:
        return likely
    return f"{likely} ({fewest.removeprefix('about ')} to {most.removeprefix('about ')})"


def _plot(budgets: Families) -> Plot:
    figure, panels = drawing.panel_for_each(budgets, 4)
    for axes, family in panels:
        curves = _curves(family)
        for method, own in curves.items():
            points = [(group.labels, group.accuracy) for group in own]
            drawing.bars(axes, method.index, method.name, points)
        if ceiling := _ceiling(family):
            look = drawing.look(ceiling.method.index, ceiling.method.name)
            look.update(marker="", linestyle="--")
            axes.axhline(100 * ceiling.accuracy.value, **look)
            if ends := ceiling.accuracy.interval:
                axes.axhspan(100 * ends[0], 100 * ends[1], color=look["color"], alpha=0.15, lw=0)
        axes.set(xlabel="Labels", ylabel="Accuracy %", xscale="log")
        ticks = [group.labels for group in max(curves.values(), key=len)]
        axes.set_xticks(ticks[:: len(ticks) // 7 + 1])
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    drawing.legend_below(figure)
    return Plot("price-of-labelling", "The price of labelling", figure, scored_on(budgets))
