"""Where reading data reports to. `twopfl check` reads as a run does, but goes on past problems."""

import logging
from collections.abc import Sequence
from pathlib import Path

from twopfl_flwr.data.batch import Batch
from twopfl_flwr.errors import DataProblems, TwopflError

log = logging.getLogger(__name__)


class Findings:
    all_well = True  # No problem so far. In a run, the first one ends it.

    def note(self, path: Path, note: str) -> None:
        log.warning("%s: %s", path, note)

    def problems(self, path: Path, problems: Sequence[str]) -> None:
        if problems:
            raise DataProblems(path, problems)

    def refuse(self, error: TwopflError) -> None:
        raise error

    def decoded(self, path: Path, batch: Batch) -> None:
        """Told of each folder's images."""
