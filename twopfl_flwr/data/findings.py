"""Receives notes and problems while data is read. A run stops at the first problem.

`twopfl check` has a subclass that collects them all.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from twopfl_flwr.data.batch import Batch
from twopfl_flwr.errors import DataProblems, TwopflError

log = logging.getLogger(__name__)


class Findings:
    no_problems = True  # Always true in a run, where a problem raises.

    def note(self, path: Path, note: str) -> None:
        log.warning("%s: %s", path, note)

    def problems(self, path: Path, problems: Sequence[str]) -> None:
        if problems:
            raise DataProblems(path, problems)

    def refuse(self, error: TwopflError) -> None:
        raise error

    def decoded(self, path: Path, batch: Batch) -> None:
        """Called with each folder's decoded images."""
