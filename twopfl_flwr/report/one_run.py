"""The report on one run."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm

from twopfl_flwr.outcomes import RoundResult, RunResult, percent
from twopfl_flwr.report import drawing
from twopfl_flwr.report.drawing import Plot
from twopfl_flwr.report.page import Page
from twopfl_flwr.report.runs import Run, baseline_of
from twopfl_flwr.report.tables import Table

_MAX_TICKS = 64
_MAX_NUMBERED = 12


def page(run: Run) -> Page:
    parts = [*_by_round(run), *(_of_result(run.result) if run.result else ())]
    if run.rounds:
        parts.append(_cost(run.rounds, run.result))
    settings = [[key, str(value)] for key, value in run.identity.items() if key != "method.phases"]
    parts.append(Table("settings", "Settings", ["Key", "Value"], settings))
    return Page(
        f"{run.settings.method.label} on {run.settings.dataset.source}", _answer(run), parts, []
    )


def _answer(run: Run) -> str:
    method, result = run.settings.method.label, run.result
    if not result:
        scores = [record.accuracy for record in run.rounds if record.accuracy is not None]
        so_far = f" Accuracy so far is {scores[-1]:.2%}." if scores else ""
        planned = run.rounds[-1].rounds if run.rounds else sum(run.settings.rounds)
        return f"This run is unfinished, after {len(run.rounds)} of {planned} rounds.{so_far}"
    where = "the test set" if result.scored_on == "test set" else "the sites' held-out labels"
    answer = f"{method} reached {result.accuracy:.2%} accuracy on {where}, "
    answer += f"with {result.labels:,} labels."
    if run.settings.method.uses_unlabelled and (base := baseline_of(run)):
        gain = 100 * (result.accuracy - base.accuracy)
        verb = "added" if gain >= 0 else "cost"
        answer += f" Unlabelled images {verb} {abs(gain):.2f} points: "
        answer += f"labels alone gave {base.accuracy:.2%}."
    return " ".join([answer, *result.caveats])


def _by_round(run: Run) -> Iterator[Plot]:
    if not (rounds := run.rounds):
        return
    figure, (axes,) = drawing.panels(1, 3.2)
    drawing.line(axes, 0, "Accuracy", [(record.round, record.accuracy) for record in rounds])
    drawing.mark_phases(axes, rounds)
    axes.set_ylabel("Accuracy %")
    yield Plot("accuracy", "Accuracy by round", figure)

    if run.makes_pseudo_labels:
        figure, (axes,) = drawing.panels(1, 3.6)
        measures = {
            "threshold": "φ",
            "ldr": "LDR",
            "pseudo_label_ratio": "Pseudo-label ratio",
            "pseudo_label_accuracy": "Pseudo-label accuracy",
        }
        for index, (key, label) in enumerate(measures.items()):
            drawing.line(axes, index, label, [(r.round, getattr(r, key)) for r in rounds])
        drawing.mark_phases(axes, rounds)
        axes.set_ylabel("%")
        drawing.legend_below(figure)
        yield Plot("pseudo-labels", "Pseudo-labelling by round", figure)


def _of_result(result: RunResult) -> Iterator[Plot | Table]:
    measures = ("accuracy", "threshold", "ldr", "pseudo_label_ratio", "pseudo_label_accuracy")
    yield Table(
        "phases",
        "By phase, in %",
        ["Phase", "Rounds", "Accuracy", "φ", "LDR", "Pseudo-label ratio", "Pseudo-label accuracy"],
        [
            [p.name, str(p.rounds), *(percent(getattr(p, m)) for m in measures)]
            for p in result.phases
        ],
    )
    scores = (result.balanced_accuracy, result.macro_f1, result.auc, result.calibration_error)
    yield Table(
        "scores",
        "The final model, in %",
        ["Accuracy", "Balanced accuracy", "Macro F1", "AUC", "Calibration error"],
        [[percent(share) for share in (result.accuracy, *scores)]],
    )

    held = np.array([[*(site.labels_by_class or ()), site.unlabelled] for site in result.sites])
    rows = [f"{drawing.short(site.name)} ({site.type})" for site in result.sites]
    columns = [*map(drawing.short, result.classes), "no label"]
    figure, (axes,) = drawing.panels(1, _height(len(rows)))
    _heat_map(axes, held, held, rows, columns, "Images")
    axes.set_ylabel("Client (type)")
    yield Plot("clients", "Who holds what", figure)

    confusion = np.array(result.confusion)
    figure, (axes,) = drawing.panels(1, _height(len(confusion)))
    shares = 100 * confusion / np.maximum(confusion.sum(1, keepdims=True), 1)
    _heat_map(axes, shares, confusion, columns[:-1], columns[:-1], "% of the true class")
    axes.set(xlabel="Predicted", ylabel="True")
    yield Plot("confusion", "Confusion matrix", figure)

    bins = result.calibration
    figure, (axes, counts) = drawing.panels(2, 3.2, columns=2)
    steps = zip(bins.images, bins.promised, bins.correct, strict=True)
    axes.plot([0, 100], [0, 100], color="grey", linestyle=":")
    drawing.line(axes, 0, "Model", [(100 * said / n, right / n) for n, said, right in steps if n])
    axes.set(xlabel="Confidence %", ylabel="Accuracy %")
    counts.stairs(
        bins.images, np.linspace(0, 100, len(bins.images) + 1), fill=True, color=drawing.colour(0)
    )
    counts.set(xlabel="Confidence %", ylabel="Images")
    yield Plot("calibration", "Calibration", figure)


def _cost(rounds: Sequence[RoundResult], result: RunResult | None) -> Table:
    rows = []
    for phase in dict.fromkeys(record.phase for record in rounds):
        own = [record for record in rounds if record.phase == phase]
        seconds, sent = sum(r.seconds for r in own), sum(r.bytes for r in own)
        rows.append(
            [
                phase,
                f"{seconds:,.1f}",
                f"{sent / 1e6:,.1f}",
                f"{sum(r.images_trained for r in own):,}",
            ]
        )
    if result and result.closing_bytes:
        rows.append(["Scoring and delivery", "–", f"{result.closing_bytes / 1e6:,.1f}", "0"])
    return Table("cost", "Time and traffic", ["Phase", "Seconds", "MB", "Images trained on"], rows)


def _height(rows: int) -> float:
    return 2.2 + min(0.3 * rows, 8.5)


def _heat_map(
    axes: Axes,
    values: np.ndarray,
    counts: np.ndarray,
    rows: list[str],
    columns: list[str],
    unit: str,
) -> None:
    # A square-root scale keeps small counts visible beside large ones.
    norm = PowerNorm(0.5, 0, max(values.max(), 1))
    image = axes.imshow(values, cmap="Blues", norm=norm, aspect="auto", interpolation="none")
    axes.figure.colorbar(image, label=unit, aspect=40)
    for axis, names in ((axes.xaxis, columns), (axes.yaxis, rows)):
        step = -(-len(names) // _MAX_TICKS)
        # Ticks are picked from the end, so that the last column, "no label", always has one.
        ticks = range(len(names))[::-step]
        axis.set_ticks(
            ticks, [names[tick] for tick in ticks], fontsize=10 if len(ticks) < 30 else 7
        )
    if len(columns) * max(map(len, columns)) > 70:
        axes.tick_params("x", rotation=90)
    if len(columns) <= _MAX_NUMBERED and len(rows) <= 2 * _MAX_NUMBERED:
        for row, column in zip(*counts.nonzero(), strict=True):
            colour = "white" if norm(values[row, column]) > 0.6 else "black"
            axes.text(
                column,
                row,
                f"{counts[row, column]:,}",
                ha="center",
                va="center",
                color=colour,
                size=8,
            )
