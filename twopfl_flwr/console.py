"""Prints the package's log."""

import io
import logging
import sys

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
