"""The poster's table and figures: accuracy and pseudo-labelling by method, phase and round."""

from collections.abc import Iterator
from itertools import zip_longest
from statistics import mean

from matplotlib.axes import Axes
from matplotlib.colors import to_rgba

from twopfl_flwr.outcomes import PhaseResult
from twopfl_flwr.report import drawing
from twopfl_flwr.report.drawing import Plot
from twopfl_flwr.report.evidence import over_seeds, score
from twopfl_flwr.report.groups import (
    Families,
    Group,
    Method,
    Spread,
    by_method,
    mean_and_deviation,
    scored_on,
)
from twopfl_flwr.report.tables import Table

_HATCHES = ("", "//", "..", "\\\\", "xx", "--", "oo")


def parts(settings: Families) -> Iterator[Plot | Table]:
    if trained := {name: own for name, own in settings.items() if any(g.phases for g in own)}:
        yield _table(trained)
        yield _accuracy_plot(trained)
    labellers: dict[Method, dict[str, Group]] = {}
    for name, family in settings.items():
        for group in family:
            if group.method.is_semi_supervised and any(r.makes_pseudo_labels for r in group.runs):
                labellers.setdefault(group.method, {})[name] = group
    if labellers:
        yield _pseudo_label_plot(labellers)


def _table(settings: Families) -> Table:
    columns = _columns([group for family in settings.values() for group in family])
    rows = []
    for name, family in settings.items():
        phases = {(g.method, phase): seeds for g in family for phase, seeds in g.phases.items()}
        cells = [_cells(phases.get(column, [])) for column in columns]
        for index, measure in enumerate(("Accuracy %", "LDR %", "Rounds")):
            rows.append([name, measure, *(cell[index] for cell in cells)])
    header = ["Setting", "", *columns.values()]
    note = f"{scored_on(settings)} LDR is a mean ± standard deviation over seeds."
    return Table("poster", "By method and phase, as on the poster", header, rows, note)


def _columns(groups: list[Group]) -> dict[tuple[Method, str], str]:
    """The heading for each method and phase, in the poster's order."""
    phases = {
        method: list(dict.fromkeys(phase for group in own for phase in group.phases))
        for method, own in by_method(groups).items()
    }

    def order(method: Method) -> tuple[int, ...]:
        """The ceiling, the baselines, then the rest by number of phases and of client types."""
        own = method.settings
        roles = (not own.reveal_labels, not own.is_labels_only, own.uses_unlabelled)
        return (*roles, len(phases[method]), sum(len(phase.types) for phase in own.phases))

    columns = [(method, phase) for method in sorted(phases, key=order) for phase in phases[method]]
    # The poster's own methods are known by their phases' names. Others need the method's name.
    distinct = len({phase for _, phase in columns}) == len(columns)
    if distinct and all(method.settings.phases for method in phases):
        return {column: column[1] for column in columns}
    return {
        (method, phase): f"{method.name}: {phase}" if len(phases[method]) > 1 else method.name
        for method, phase in columns
    }


def _cells(seeds: list[PhaseResult]) -> tuple[str, str, str]:
    return (
        str(over_seeds(map(score, seeds)) or "–"),
        mean_and_deviation(phase.ldr for phase in seeds),
        f"{round(mean(phase.rounds for phase in seeds), 2):g}" if seeds else "–",
    )


def _accuracy_plot(settings: Families) -> Plot:
    figure, panels = drawing.panel_for_each(settings, 3.2)
    for axes, family in panels:
        for group in family:
            by_round = zip_longest(*(map(score, run.rounds) for run in group.runs))
            means = list(enumerate(map(over_seeds, by_round), 1))
            drawing.band(axes, group.method.index, group.method.name, means)
        # Marking every method's switches would hide the curves.
        if phased := next((group for group in family if len(group.phases) > 1), None):
            drawing.mark_switches(axes, phased.first.rounds, f"{phased.method.name} changes phase")
        drawing.round_axis(axes, max(len(run.rounds) for group in family for run in group.runs))
        axes.set_ylabel("Accuracy %")
    drawing.legend_below(figure)
    return Plot("accuracy", "Accuracy by round", figure, scored_on(settings))


def _pseudo_label_plot(labellers: dict[Method, dict[str, Group]]) -> Plot:
    """A panel for each method, with a cluster of bars for each setting."""
    columns = 2 if len(labellers) > 1 and max(map(len, labellers.values())) <= 2 else 1
    figure, grid = drawing.panels(len(labellers), 3.6 if len(labellers) == 1 else 2.4, columns)
    for axes, method in zip(grid, sorted(labellers), strict=True):
        names = list(labellers[method])[: drawing.MAX_SETTINGS]
        _phase_bars(axes, method, [labellers[method][name] for name in names])
        labels = [drawing.wrapped(name, 100 // (columns * len(names))) for name in names]
        axes.set_xticks(range(len(names)), labels, fontsize=8)
        axes.set(ylabel="Pseudo-labelled %", ylim=(0, 115), yticks=range(0, 101, 20))
        axes.set_title(drawing.wrapped(method.name, 100 // columns))
    return Plot("pseudo-labels", "Unlabelled images that get a pseudo-label, by phase", figure)


def _phase_bars(axes: Axes, method: Method, groups: list[Group]) -> None:
    """In the method's colour, darker with each phase."""
    phases = list(dict.fromkeys(phase for group in groups for phase in group.phases))
    step = 0.78 / max(len(phases), 3)
    for index, phase in enumerate(phases):
        ratios = [Spread.of(p.pseudo_label_ratio for p in g.phases.get(phase, [])) for g in groups]
        axes.bar(
            [place + (index - (len(phases) - 1) / 2) * step for place in range(len(groups))],
            [100 * ratio.mean if ratio else 0 for ratio in ratios],
            0.92 * step,
            label=drawing.legend_label(drawing.short(phase)),
            color=to_rgba(drawing.colour(method.index), 0.3 + 0.7 * (index + 1) / len(phases)),
            hatch=_HATCHES[index % len(_HATCHES)],
            edgecolor="white",
        )
    axes.set_xlim(-0.5, len(groups) - 0.5)
    axes.legend(loc="upper center", ncols=3, fontsize=8, borderaxespad=0)
