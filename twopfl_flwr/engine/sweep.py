"""`twopfl run -m`: Hydra's multirun, with one folder a job, and finished jobs skipped."""

import os
import re
import secrets
import shutil
import sys
import time
import traceback
from argparse import ArgumentParser
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import hydra
from filelock import FileLock
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from twopfl_flwr.config import saved
from twopfl_flwr.config.compose import CONF_DIR, quoted, validate
from twopfl_flwr.config.grids import Grids, key_of, plan
from twopfl_flwr.config.schema import OPERATIONAL, Frozen, Settings
from twopfl_flwr.engine.launch import dispatch
from twopfl_flwr.errors import DataChanged, TwopflError
from twopfl_flwr.host import cores, user_path
from twopfl_flwr.layout import LOG, RESULT
from twopfl_flwr.names import digest
from twopfl_flwr.outcomes import read_result
from twopfl_flwr.run.folder import with_absolute_paths
from twopfl_flwr.storage import explained, write_whole

_DIGEST_LENGTH = 12
_KILLED = "It was killed, or is still running on the cluster."


class _Outcome(Frozen):
    """How a job ended. It is passed in a file, because the job may run on another machine."""

    label: str
    val_accuracy: float | None = None
    error: str | None = None


def sweep(words: Sequence[str]) -> None:
    grids = plan(words)
    parent = user_path(grids.first.out or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-sweep").absolute()
    outcome_dir = parent / ".hydra" / f"outcomes-{secrets.token_hex(4)}"
    with explained(parent):
        outcome_dir.mkdir(parents=True)
    try:
        problems = [_run_grid(parent, outcome_dir, grids, grid) for grid in grids.words]
        outcomes = sorted(_read_outcomes(outcome_dir).values(), key=lambda one: one.label)
    finally:
        shutil.rmtree(outcome_dir, ignore_errors=True)

    if grids.first.report and any(parent.glob(f"*/{RESULT}")):
        from twopfl_flwr.report.write import write_report

        written = write_report(parent)
        print("", *written.problems, written.answer, written.path, sep="\n", flush=True)
    if grids.searching and (scored := [one for one in outcomes if not one.error]):
        best = max(scored, key=lambda one: one.val_accuracy or 0)
        print(f"\nBest validation accuracy, {best.val_accuracy:.2%}: {best.label}", flush=True)
    failures = [f"{one.label}: {one.error}" for one in outcomes if one.error]
    if failures := failures + list(filter(None, problems)):
        raise TwopflError(
            "\n  ".join(["Some jobs failed. Run the sweep again to retry only those.", *failures])
        )


def _run_grid(parent: Path, outcome_dir: Path, grids: Grids, words: list[str]) -> str | None:
    """Returns what stopped Hydra or its plug-in, if anything did."""
    failed: set[str] = set()
    folders = _job_folders(parent)

    def task(config: DictConfig) -> float | None:
        job = HydraConfig.get().overrides.task
        label = " ".join(word for word in job if key_of(word) in grids.swept)
        if (entry := outcome_dir / digest(repr(job))).name in failed:
            return None
        with FileLock(outcome_dir.parent / f"{entry.name}.lock"):  # A search can draw a job twice.
            write_whole(entry, _Outcome(label=label, error=_KILLED).model_dump_json().encode())
            outcome = _run_job(parent, folders, label, grids, config)
            write_whole(entry, outcome.model_dump_json().encode())
        return outcome.val_accuracy

    # Hydra's plug-ins are reached only through hydra.main, which reads the command line.
    sys.argv[1:] = ["-m", f"hydra.sweep.dir={quoted(str(outcome_dir.parent))}", *words]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hand failures to us, in place of a traceback.
    while True:
        try:
            # From Python 3.14, argparse rejects the help text of one of Hydra 1.3's options.
            with patch.object(ArgumentParser, "_check_help", create=True):
                hydra.main(str(CONF_DIR), "config", version_base="1.3")(task)()
        except Exception as error:
            newly_failed = {
                name for name, one in _read_outcomes(outcome_dir).items() if one.error
            } - failed
            # joblib abandons all its jobs when one worker is killed, as for lack of memory.
            if not (isinstance(error, BrokenExecutor) and newly_failed):
                return f"{type(error).__name__}: {error}"
            failed |= newly_failed
        else:
            return None


def _read_outcomes(outcome_dir: Path) -> dict[str, _Outcome]:
    entries = (path for path in sorted(outcome_dir.iterdir()) if not path.suffix)
    return {path.name: _Outcome.model_validate_json(path.read_bytes()) for path in entries}


def _run_job(
    parent: Path, folders: dict[str, Path], label: str, grids: Grids, config: DictConfig
) -> _Outcome:
    own = HydraConfig.get()
    try:
        settings = validate(config)
        if jobs := own.launcher.get("n_jobs"):
            settings = _sharing_cores(settings, jobs)
        side_by_side = own.runtime.choices["hydra/launcher"] != "basic"
        result = read_result(run_once(parent, label, settings, side_by_side, folders))
        if grids.searching and result.val_accuracy is None:
            raise TwopflError("Too few labels for a validation split. Add one, or label more.")
        return _Outcome(label=label, val_accuracy=result.val_accuracy)
    except TwopflError as error:
        print(f"Error in {label}: {error}", file=sys.stderr, flush=True)
        return _Outcome(label=label, error=str(error))
    except Exception as error:
        traceback.print_exc()
        return _Outcome(label=label, error=repr(error))


def _sharing_cores(settings: Settings, jobs: int) -> Settings:
    """joblib counts a negative number of jobs back from the number of cores."""
    jobs = jobs if jobs > 0 else max(1, cores() + 1 + jobs)
    return settings.but(workers=settings.workers or max(1, cores() // (jobs * settings.threads)))


def run_once(
    parent: Path,
    label: str,
    settings: Settings,
    to_file: bool = False,
    folders: dict[str, Path] | None = None,
) -> Path:
    """Run a job in a folder of its own under `parent`, or as much of it as is not yet done.

    A sweep passes `folders`, from `_job_folders`, so that `parent` is not listed for each job.
    """
    folder = _folder(parent, _job_folders(parent) if folders is None else folders, label, settings)
    if (folder / RESULT).exists():
        _check_data(folder, with_absolute_paths(settings))
        print(f"Already finished: {folder}", flush=True)
        return folder
    with ExitStack() as stack:
        if to_file:
            with explained(folder):
                folder.mkdir(exist_ok=True)
                log = stack.enter_context((folder / LOG).open("a", encoding="utf-8"))
            stack.enter_context(redirect_stdout(log))
        print(f"\n{label}", flush=True)
        dispatch(settings.but(out=str(folder), resume=True))
    if to_file:
        print(f"Finished: {folder}", flush=True)
    return folder


def _check_data(folder: Path, settings: Settings) -> None:
    """Refuse a finished job whose data has changed.

    A deployment's data cannot be read from here, and a public data set does not change.
    """
    if not settings.dataset.is_own or settings.engine == "deployment":
        return
    from twopfl_flwr.data import sources

    before = read_result(folder).fingerprint
    if before and before != sources.fingerprint(settings.dataset, settings.search):
        raise DataChanged(str(settings.dataset.root))


def _job_folders(parent: Path) -> dict[str, Path]:
    """By the digest that ends each one's name."""
    return {path.name[-_DIGEST_LENGTH:]: path for path in parent.glob("*")}


def _folder(parent: Path, folders: dict[str, Path], label: str, settings: Settings) -> Path:
    """The digest alone identifies a job, as its label depends on what else is swept."""
    swept_operations = sorted(word for word in label.split() if key_of(word) in OPERATIONAL)
    job = saved.identity(with_absolute_paths(settings)), swept_operations
    code = digest(repr(job))[:_DIGEST_LENGTH]
    readable = re.sub(r"[^\w.=+-]+", "_", label)[:150]
    return folders.setdefault(code, parent / f"{readable}-{code}".lstrip("-"))
