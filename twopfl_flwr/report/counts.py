"""A run's figures of counts: who holds what, the confusion matrix, and calibration."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm

from twopfl_flwr.evaluation import intervals
from twopfl_flwr.outcomes import RunResult
from twopfl_flwr.report import drawing
from twopfl_flwr.report.drawing import Plot
from twopfl_flwr.report.evidence import Score, coverage

_MAX_TICKS = 64
_MAX_NUMBERED = 12
_FEWEST_IMAGES = 10  # For a point of calibration.


def holdings(result: RunResult) -> Iterator[Plot]:
    holders = [
        (f"{drawing.short(site.name)} ({site.type})", site.labels_by_class, site.unlabelled)
        for site in result.sites
    ]
    masked = any(labels is None or rest is None for _, labels, rest in holders)
    holders += [("All sites", result.labels_by_class, result.unlabelled)] * masked
    known = [(n, [*labels, rest]) for n, labels, rest in holders if labels and rest is not None]
    if not known:
        return
    held = np.array([counts for _, counts in known])
    figure, (axes,) = drawing.panels(1, _height(len(known)))
    columns = [*map(drawing.short, result.classes), "no label"]
    _heat_map(axes, held, held, [name for name, _ in known], columns, "Images")
    axes.set_ylabel("Client (type)")
    note = "A site whose counts were masked shows only in the total." * masked
    yield Plot("clients", "Who holds what", figure, note)


def confusion(result: RunResult) -> Iterator[Plot]:
    if not result.confusion:
        return
    counts, names = np.array(result.confusion), list(map(drawing.short, result.classes))
    figure, (axes,) = drawing.panels(1, _height(len(counts)))
    shares = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
    _heat_map(axes, shares, counts, names, names, "% of the true class")
    axes.set(xlabel="Predicted", ylabel="True")
    yield Plot("confusion", "Confusion matrix", figure, f"On {coverage([result])}.")


def calibration(result: RunResult) -> Iterator[Plot]:
    if not (bins := result.calibration):
        return
    points = [
        (100 * said / images, _accuracy(right, images, result))
        for images, said, right in zip(bins.images, bins.promised, bins.correct, strict=True)
        if images >= _FEWEST_IMAGES
    ]
    if not points:
        return
    figure, (axes, counts) = drawing.panels(2, 3.2, columns=2)
    axes.plot([0, 100], [0, 100], color="grey", linestyle=":")
    drawing.bars(axes, 0, "Model", points)
    axes.set(xlabel="Confidence %", ylabel="Accuracy %")
    counts.stairs(
        bins.images, np.linspace(0, 100, len(bins.images) + 1), fill=True, color=drawing.colour(0)
    )
    counts.set(xlabel="Confidence %", ylabel="Images")
    note = f"On {coverage([result])}. A point needs {_FEWEST_IMAGES} images."
    note += " Bars are 95% intervals." * bool(points[0][1].interval)
    yield Plot("calibration", "Calibration", figure, note)


def _accuracy(right: int, images: int, result: RunResult) -> Score:
    """Bins do not record their patients, so each patient is taken to count as one image."""
    if not (result.patients and result.images):
        return Score(right / images, None)
    n, k = (count * result.patients / result.images for count in (images, right))
    found = intervals.proportion(np.array([n, n, k, n, k, k]))
    return Score(right / images, found.interval if found else None)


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
