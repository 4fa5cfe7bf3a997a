"""Prints the package's log, and the progress of long work."""

import io
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 15
_PREFIXES = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stdout is looked up each time, because the progress bar and Flower both replace it.
        print(_PREFIXES.get(record.levelno, "") + self.format(record), flush=True)


def show_log() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every encoding has a φ.
    logger = logging.getLogger("twopfl_flwr")
    logger.handlers, logger.propagate = [_Printer()], False
    logger.setLevel(logging.INFO)


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how many more are done.

    A terminal gets a bar, and anything else an occasional line.
    """
    if sys.stdout.isatty():
        from rich.progress import Progress

        with Progress(transient=True, refresh_per_second=2) as bar:
            task = bar.add_task(title, total=total)
            yield lambda count: bar.advance(task, count)
        return

    started = shown = time.monotonic()
    done = 0

    def advance(count: int) -> None:
        nonlocal done, shown
        done += count
        if (now := time.monotonic()) - shown >= _SECONDS_BETWEEN_LINES:
            shown, left = now, round((now - started) * (total - done) / max(done, 1))
            log.info("%s: %d%%, %d:%02d left", title, 100 * done // total, *divmod(left, 60))

    yield advance
