"""Reads run folders, finished or not."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from twopfl_flwr.config import saved
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.layout import CONFIG, RESULT, ROUNDS
from twopfl_flwr.outcomes import RoundResult, RunResult, read_result


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: Settings
    rounds: list[RoundResult]
    result: RunResult | None

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Runs on a folder that changed in between are not to be averaged or compared."""
        data = self.result.fingerprint if self.result and self.settings.dataset.is_own else None
        return saved.identity(self.settings) | ({"data": data} if data else {})

    def same_but_for(self, *prefixes: str) -> str:
        """Equal for runs that differ in no other setting."""
        return repr([item for item in self.identity.items() if not item[0].startswith(prefixes)])


def is_run(folder: Path) -> bool:
    return (folder / ROUNDS).exists() or (folder / RESULT).exists()


def read_run(folder: Path) -> Run:
    settings = saved.read(folder / CONFIG)
    try:
        # What follows the last line end is a line still being written.
        lines = (folder / ROUNDS).read_bytes().split(b"\n")[:-1]
        rounds = [RoundResult.model_validate_json(line) for line in lines]
    except (OSError, ValueError) as error:
        raise TwopflError(
            f"{folder / ROUNDS} is damaged. Restore it, or run the job again."
        ) from error
    return Run(
        folder, settings, rounds, read_result(folder) if (folder / RESULT).exists() else None
    )


def find_runs(parent: Path) -> tuple[list[Run], list[str]]:
    """The runs below `parent`, and what is wrong with those that cannot be read."""
    folders = {path.parent for name in (ROUNDS, RESULT) for path in parent.rglob(name)}
    runs, problems = [], []
    for folder in sorted(folders):
        try:
            runs.append(read_run(folder))
        except TwopflError as error:
            problems.append(str(error))
    return runs, problems


def baseline_of(run: Run) -> RunResult | None:
    """A finished labels-only run beside it, with the same seed and other settings."""
    for path in sorted(run.folder.parent.glob(f"*/{RESULT}")):
        try:
            # Parsing every sibling's settings would make a long sweep quadratic.
            if b"labels-only" in path.with_name(CONFIG).read_bytes():
                other = read_run(path.parent)
                is_baseline = other.settings.method.name == "labels-only"
                if is_baseline and other.same_but_for("method.") == run.same_but_for("method."):
                    return other.result
        except (OSError, TwopflError):
            continue
    return None
