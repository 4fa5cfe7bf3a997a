"""The look that all figures share."""

import io
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from twopfl_flwr.outcomes import RoundResult
from twopfl_flwr.report.evidence import Score

# Okabe and Ito's colours, then some of Paul Tol's. Both sets were made for colour blindness.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    *("#882255", "#999933", "#332288", "#888888", "#117733", "#AA4499"),
)
# With 13 colours and 11 markers, no pair repeats in the first 143 lines.
MARKERS = "osD^vPX<>*h"
MAX_SETTINGS = 6  # In one figure.
WIDTH = 9


@dataclass(frozen=True)
class Plot:
    name: str  # Of its exported files.
    title: str
    figure: Figure
    note: str = ""  # Shown above it on a page.

    def render(self, kind: str) -> bytes:
        file = io.BytesIO()
        with warnings.catch_warnings():
            # Matplotlib's font lacks some scripts. The page shows them in the browser's fonts.
            warnings.filterwarnings("ignore", "Glyph")
            self.figure.savefig(file, format=kind, dpi=200 if kind == "png" else 100)
        return file.getvalue()


def style() -> AbstractContextManager[None]:
    return matplotlib.rc_context(
        {
            "text.parse_math": False,  # A $ in a class name is a $.
            "svg.fonttype": "none",
            "pdf.fonttype": 42,
            "font.size": 10,
            "axes.titlesize": 10,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "legend.frameon": False,
            "lines.markersize": 4,
        }
    )


def panels(count: int, height: float, columns: int = 1) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure((WIDTH, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def panel_for_each[T](
    settings: Mapping[str, T], height: float
) -> tuple[Figure, list[tuple[Axes, T]]]:
    """A titled panel for each of the first few settings."""
    shown = list(settings)[:MAX_SETTINGS]
    figure, grid = panels(len(shown), height, columns=2)
    for axes, name in zip(grid, shown, strict=True):
        axes.set_title(wrapped(name, 50))
    return figure, [(axes, settings[name]) for axes, name in zip(grid, shown, strict=True)]


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def look(index: int, label: str) -> dict[str, Any]:
    """Each line has its own marker, so colour is never the only cue."""
    return {
        "label": legend_label(label),
        "color": colour(index),
        "marker": MARKERS[index % len(MARKERS)],
        "linestyle": ("-", "-", "--", "-.")[index % 4],
    }


def line(axes: Axes, index: int, label: str, points: Sequence[tuple[float, float | None]]) -> None:
    """Draws shares as percentages, and skips those that are None."""
    if known := [(x, 100 * y) for x, y in points if y is not None]:
        axes.plot(*zip(*known, strict=True), markevery=len(known) // 40 + 1, **look(index, label))


def band(axes: Axes, index: int, label: str, points: Sequence[tuple[float, Score | None]]) -> None:
    """A line, with its intervals shaded."""
    line(axes, index, label, [(x, score.value) for x, score in points if score])
    ends = [(x, 100 * s.interval[0], 100 * s.interval[1]) for x, s in points if s and s.interval]
    if len(ends) == 1:
        axes.vlines(*ends[0], color=colour(index), alpha=0.3, linewidth=6)
    elif ends:
        xs, lows, highs = zip(*ends, strict=True)
        axes.fill_between(xs, lows, highs, color=colour(index), alpha=0.15, linewidth=0)


def bars(axes: Axes, index: int, label: str, points: Sequence[tuple[float, Score]]) -> None:
    """A line, with its intervals as error bars."""
    line(axes, index, label, [(x, score.value) for x, score in points])
    for x, score in points:
        if score.interval:
            axes.vlines(x, 100 * score.interval[0], 100 * score.interval[1], color=colour(index))


def round_axis(axes: Axes, rounds: int) -> None:
    axes.set(xlabel="Round", xlim=(0.5, max(rounds, 1) + 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def mark_switches(axes: Axes, rounds: Sequence[RoundResult], label: str = "") -> list[float]:
    """Draws a dotted line wherever the phase changes, and returns their positions."""
    switches = [b.round - 0.5 for a, b in pairwise(rounds) if a.phase != b.phase]
    for switch in switches:
        axes.axvline(switch, color="grey", linestyle=":", label=legend_label(label))
    return switches


def mark_phases(axes: Axes, rounds: Sequence[RoundResult]) -> None:
    """An axis of one run's rounds, with each phase named above it."""
    round_axis(axes, len(rounds))
    edges = [0.5, *mark_switches(axes, rounds), len(rounds) + 0.5]
    top = axes.secondary_xaxis("top")
    top.set_ticks(
        [(start + end) / 2 for start, end in pairwise(edges)],
        [phase for phase, _ in groupby(record.phase for record in rounds)],
    )
    top.tick_params(length=0)
    top.spines["top"].set_visible(False)


def legend_label(text: str) -> str:
    """Matplotlib leaves a label out of the legend if it starts with an underscore."""
    return f" {text}" if text.startswith("_") else text


def legend_below(figure: Figure) -> None:
    """One legend for all panels. The figure grows to hold it."""
    entries: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip((textwrap.fill(text, 90) for text in labels), handles, strict=True))
    if entries:
        columns = min(max(110 // (max(map(len, entries)) + 8), 1), 4)
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns)
        figure.set_figheight(figure.get_figheight() + 0.22 * ((len(entries) - 1) // columns))


def short(text: str, length: int = 18) -> str:
    return text if len(text) <= length else f"{text[: length // 2]}…{text[-(length // 2 - 1) :]}"


def wrapped(text: str, width: int) -> str:
    return textwrap.fill(text, width, max_lines=4, placeholder="…")
