"""Progress while a job runs, and its closing table."""

import io
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from twopfl_flwr.run.result import RunResult
from twopfl_flwr.strategy.records import RoundRecord

log = logging.getLogger(__name__)
ShowRound = Callable[[RoundRecord, float], None]


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stdout is looked up each time, because the progress bar and Flower both replace it.
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + self.format(record), flush=True)


def show_log() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every encoding has a φ.
    logger = logging.getLogger("twopfl_flwr")
    logger.handlers, logger.propagate = [_Printer()], False
    logger.setLevel(logging.INFO)


@contextmanager
def progress(rounds: int) -> Iterator[ShowRound]:
    """A bar on a terminal; elsewhere, a line a round."""
    started = time.monotonic()
    bar = Progress(
        BarColumn(bar_width=None),
        TextColumn("{task.description}", markup=False),
        disable=not sys.stdout.isatty(),
        transient=True,
        refresh_per_second=2,
    )
    task = bar.add_task(f"round 1/{rounds}", total=rounds)
    labelling = ""
    reason: str | None = None

    def show(record: RoundRecord, accuracy: float) -> None:
        nonlocal labelling, reason
        if record.threshold is not None:
            labelling = f"φ {record.threshold:.2f}  pseudo {record.pseudo_label_ratio:.0%}  "
        elif bar.disable:
            labelling = ""
        pace = (time.monotonic() - started) / record.round
        minutes, seconds = divmod(round(pace * (record.rounds - record.round)), 60)
        line = (
            f"{record.phase}  round {record.round}/{record.rounds}  accuracy {accuracy:.2%}  "
            f"{labelling}{minutes}:{seconds:02} left"
        )
        bar.update(task, completed=record.round, total=record.rounds, description=line)
        if bar.disable:
            log.info("%s", line)
        if record.threshold_reason not in (None, reason) and record.class_thresholds:
            reason = record.threshold_reason
            phis = sorted({min(record.class_thresholds), max(record.class_thresholds)})
            log.info("  φ %s: %s", "–".join(f"{phi:.2f}" for phi in phis), reason)

    with bar:
        yield show


def show_result(result: RunResult) -> None:
    table = Table("", box=box.SIMPLE_HEAD)
    for phase in result.phases:
        table.add_column(Text(phase.name), justify="right")
    phases = result.phases
    table.add_row("Accuracy %", *(_percent(phase.accuracy) for phase in phases))
    table.add_row("LDR %", *(_percent(phase.ldr) for phase in phases))
    if any(phase.threshold is not None for phase in phases):
        table.add_row("Pseudo-labelled %", *(_percent(p.pseudo_label_ratio) for p in phases))
        table.add_row("  of which right %", *(_percent(p.pseudo_label_accuracy) for p in phases))
        table.add_row("φ", *(f"{phase.threshold:.2f}" for phase in phases))
    table.add_row("Rounds", *(str(phase.rounds) for phase in phases))
    Console().print(table)
    log.info(
        "Test accuracy %.2f%%, balanced %.2f%%, in %.0f s",
        *(100 * result.accuracy, 100 * result.balanced_accuracy, result.seconds),
    )


def _percent(share: float | None) -> str:
    return "–" if share is None else f"{100 * share:.2f}"
