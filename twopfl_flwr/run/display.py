"""Progress while a job runs, and its closing table."""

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

from twopfl_flwr.errors import listing
from twopfl_flwr.outcomes import RoundResult, RunResult, Scores, with_interval
from twopfl_flwr.privacy.policy import FEWEST
from twopfl_flwr.report import score_tables, tables

log = logging.getLogger(__name__)
_MOST_CLASSES = 20
ShowRound = Callable[[RoundResult], None]


@contextmanager
def progress(rounds: int, masked: bool) -> Iterator[ShowRound]:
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
    labelling, shown = "", 0
    reason: str | None = None

    def show(record: RoundResult) -> None:
        nonlocal labelling, reason, shown
        if record.threshold is not None:
            labelling = f"φ {record.threshold:.2f}  pseudo {record.pseudo_label_ratio:.0%}  "
        elif bar.disable:
            labelling = ""
        shown += 1
        pace = (time.monotonic() - started) / shown
        minutes, seconds = divmod(round(pace * (record.rounds - record.round)), 60)
        accuracy = with_interval(record.accuracy, record.accuracy_interval)
        line = (
            f"{record.phase}  round {record.round}/{record.rounds}  "
            f"{'' if record.accuracy is None else f'accuracy {accuracy}  '}"
            f"{labelling}{minutes}:{seconds:02} left"
        )
        if record.missing:
            line += f"  without {listing(record.missing)}"
        if masked and 0 < record.clients < FEWEST:
            line += f"  only {record.clients} to mask"
        bar.update(task, completed=record.round, total=record.rounds, description=line)
        if bar.disable:
            log.info("%s", line)
        if record.threshold_reason not in (None, reason) and record.class_thresholds:
            reason = record.threshold_reason
            phis = sorted({min(record.class_thresholds), max(record.class_thresholds)})
            log.info("  φ %s: %s", "–".join(f"{phi:.2f}" for phi in phis), reason)

    with bar:
        yield show


def show_result(result: RunResult, by_site: bool) -> None:
    shown = [score_tables.by_phase(result)] if result.phases else []
    if by_site:
        shown += filter(None, [score_tables.by_site(result), score_tables.comparison(result)])
    for table in shown:
        _print(table)
    log.info("Finished in %.0f s", result.seconds)
    for sentence in result.privacy.sentences:
        log.info("%s", sentence)
    show_scores(result, " ".join([result.headline, *result.caveats]), by_class=by_site)
    if result.missing:
        log.warning(
            "%s did not get the final model. Resume the run once they are back",
            listing(result.missing),
        )


def show_scores(scores: Scores, headline: str, by_class: bool) -> None:
    """The warnings come last, where they stay in sight."""
    if by_class and 0 < len(scores.by_class) <= _MOST_CLASSES:
        _print(score_tables.by_class(scores.by_class))
    if scores.accuracy is not None:
        _print(score_tables.overall(scores))
    log.info("%s", headline)
    if point := scores.decision.operating_point:
        log.info("%s", point)
    for warning in scores.warnings:
        log.warning("%s", warning)


def _print(table: tables.Table) -> None:
    shown = Table(title=table.title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for position, heading in enumerate(table.header):
        shown.add_column(Text(heading), justify="right" if position else "left", overflow="fold")
    for row in table.rows:
        shown.add_row(*map(Text, row))
    Console(width=None if sys.stdout.isatty() else 160).print(shown)
