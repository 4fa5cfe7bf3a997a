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
from twopfl_flwr.outcomes import RoundResult, RunResult, percent

log = logging.getLogger(__name__)
ShowRound = Callable[[RoundResult], None]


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
        line = (
            f"{record.phase}  round {record.round}/{record.rounds}  "
            f"accuracy {percent(record.accuracy)}%  {labelling}{minutes}:{seconds:02} left"
        )
        if record.missing:
            line += f"  without {listing(record.missing)}"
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
    table = Table("", box=box.SIMPLE_HEAD)
    for phase in result.phases:
        table.add_column(Text(phase.name), justify="right")
    phases = result.phases
    table.add_row("Accuracy %", *(percent(phase.accuracy) for phase in phases))
    table.add_row("LDR %", *(percent(phase.ldr) for phase in phases))
    if any(phase.threshold is not None for phase in phases):
        table.add_row("Pseudo-labelled %", *(percent(p.pseudo_label_ratio) for p in phases))
        table.add_row("  of which right %", *(percent(p.pseudo_label_accuracy) for p in phases))
        table.add_row("φ", *("–" if p.threshold is None else f"{p.threshold:.2f}" for p in phases))
    table.add_row("Rounds", *(str(phase.rounds) for phase in phases))
    Console().print(table)
    if by_site:
        _show_sites(result)
    log.info(
        "%s %.2f%%, balanced %.2f%%, macro F1 %.2f%%, AUC %s, calibration error %.2f%%, in %.0f s",
        "Test accuracy"
        if result.scored_on == "test set"
        else "Accuracy on the sites' held-out labels",
        *(100 * result.accuracy, 100 * result.balanced_accuracy, 100 * result.macro_f1),
        "–" if result.auc is None else f"{result.auc:.3f}",
        *(100 * result.calibration_error, result.seconds),
    )
    for caveat in result.caveats:
        log.info("%s", caveat)
    if result.missing:
        log.warning(
            "%s did not get the final model. Resume the run once they are back",
            listing(result.missing),
        )


def _show_sites(result: RunResult) -> None:
    table = Table("Site", "Type", box=box.SIMPLE_HEAD)
    for heading in ("Labelled", "Unlabelled", "Scored on", "Accuracy %", "Balanced %"):
        table.add_column(heading, justify="right")
    for site in result.sites:
        counts = (sum(site.labels_by_class), site.unlabelled, site.scored_on)
        table.add_row(
            Text(site.name),
            site.type,
            *(f"{n:,}" for n in counts),
            percent(site.accuracy),
            percent(site.balanced_accuracy),
        )
    Console().print(table)
