"""The look that all figures share."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from twopfl_flwr.outcomes import RoundResult

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^vPX"
WIDTH = 9


@dataclass(frozen=True)
class Plot:
    name: str  # Of its files.
    title: str
    figure: Figure

    def render(self, kind: str) -> bytes:
        file = io.BytesIO()
        with warnings.catch_warnings():
            # In the page, the browser's fonts draw such letters.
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


def line(axes: Axes, index: int, label: str, points: Sequence[tuple[float, float | None]]) -> None:
    """In per cent. Each line has its own marker, so colour is never the only cue."""
    if known := [(x, 100 * y) for x, y in points if y is not None]:
        axes.plot(
            *zip(*known, strict=True),
            label=label,
            color=COLOURS[index % len(COLOURS)],
            marker=MARKERS[index % len(MARKERS)],
            linestyle=("-", "-", "--", "-.")[index % 4],
            markevery=len(known) // 40 + 1,
        )


def mark_phases(axes: Axes, rounds: Sequence[RoundResult], named: bool = True) -> None:
    switches = [
        after.round - 0.5 for before, after in pairwise(rounds) if before.phase != after.phase
    ]
    for switch in switches:
        axes.axvline(switch, color="grey", linestyle=":")
    axes.set(xlabel="Round", xlim=(0.5, len(rounds) + 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if named:
        middles = [(a + b) / 2 for a, b in pairwise([0.5, *switches, len(rounds) + 0.5])]
        top = axes.secondary_xaxis("top")
        top.set_ticks(middles, list(dict.fromkeys(record.phase for record in rounds)))
        top.tick_params(length=0)
        top.spines["top"].set_visible(False)


def legend_below(figure: Figure) -> None:
    entries: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if entries:
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=4)


def short(text: str, length: int = 18) -> str:
    return text if len(text) <= length else f"{text[: length // 2]}…{text[-(length // 2 - 1) :]}"


def wrapped(text: str, width: int) -> str:
    return textwrap.fill(text, width, max_lines=4, placeholder="…")
