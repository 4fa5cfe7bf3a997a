"""Reads run folders, finished or not."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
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
        """Its settings, plus a fingerprint of a user's own data, which may change between runs."""
        data = self.result.fingerprint if self.result and self.settings.dataset.is_own else None
        return saved.identity(self.settings) | ({"data": data} if data else {})

    @property
    def is_scored(self) -> bool:
        return self.result is not None and self.result.accuracy is not None

    @property
    def makes_pseudo_labels(self) -> bool:
        return any(r.threshold is not None or r.pseudo_label_ratio for r in self.rounds)

    def section(self, prefix: str) -> dict[str, Any]:
        """The settings whose keys start with `prefix`, keyed without it."""
        items = self.identity.items()
        return {key.removeprefix(prefix): value for key, value in items if key.startswith(prefix)}

    def without(self, *prefixes: str) -> dict[str, Any]:
        return {key: value for key, value in self.identity.items() if not key.startswith(prefixes)}

    def same_but_for(self, *prefixes: str) -> str:
        """A key that two runs share if they differ only in settings with these prefixes."""
        return repr(sorted(self.without(*prefixes).items()))


def gather[Item, Key](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    found: dict[Key, list[Item]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return found


def is_run(folder: Path) -> bool:
    return (folder / ROUNDS).exists() or (folder / RESULT).exists()


def read_run(folder: Path) -> Run:
    settings = saved.read(folder / CONFIG)
    try:
        # Text after the last newline is a record still being written.
        lines = (folder / ROUNDS).read_bytes().split(b"\n")[:-1] if settings.trains else []
        rounds = [RoundResult.model_validate_json(line) for line in lines]
    except (OSError, ValueError) as error:
        raise TwopflError(
            f"{folder / ROUNDS} is damaged. Restore it, or run the job again."
        ) from error
    result = read_result(folder) if (folder / RESULT).exists() else None
    if result and settings.dataset.source == "sites" and result.format == 1:
        result = _with_places(result)
    return Run(folder, settings, rounds, result)


def _with_places(result: RunResult) -> RunResult:
    """Format 1 does not list where it was measured, but its sites' scores tell."""
    measured = [site.name for site in result.sites if site.accuracy is not None]
    return result.but(
        measured_at=measured if result.scored_on == "sites" else [],
        not_measured=[site.name for site in result.sites if site.accuracy is None],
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
    """The result of a run in a sibling folder that differs only in training on labels alone."""
    for path in sorted(run.folder.parent.glob(f"*/{RESULT}")):
        try:
            config = path.with_name(CONFIG)
            if _is_labels_only(config, config.stat().st_mtime_ns):
                other = read_run(path.parent)
                if other.is_scored and other.same_but_for("method.") == run.same_but_for("method."):
                    return other.result
        except (OSError, TwopflError):
            continue
    return None


@cache
def _is_labels_only(config: Path, modified: int) -> bool:
    """Cached until the file changes, as each job of a sweep asks this about all the others."""
    return saved.read(config).method.is_labels_only
