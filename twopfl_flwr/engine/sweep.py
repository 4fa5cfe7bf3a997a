"""`twopfl run -m`: Hydra's multirun, with one folder a job, and finished jobs skipped."""

import hashlib
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override, Quote, QuotedString
from omegaconf import DictConfig

from twopfl_flwr.config.compose import CONF_DIR, compose, parse, quote_values, validate
from twopfl_flwr.config.schema import OPERATIONAL, Settings, user_path
from twopfl_flwr.engine.launch import launch
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.layout import RESULT


def sweep(words: Sequence[str]) -> None:
    grids = [quote_values(grid) for grid in _expand_experiment(words)]
    checked = [_check_choices(parse(grid)) for grid in grids]
    out = checked[0].out or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-sweep"
    parent = user_path(out).absolute()
    succeeded = [_run_grid(parent, grid) for grid in grids]
    if checked[0].report and any(parent.glob(f"*/{RESULT}")):
        from twopfl_flwr.report.write import write_report

        written = write_report(parent)
        print("", *written.problems, written.answer, written.path, sep="\n", flush=True)
    if not all(succeeded):
        raise TwopflError(
            "Some jobs failed; each is named above. Run the sweep again to retry only those."
        )


def _expand_experiment(words: Sequence[str]) -> list[list[str]]:
    """An experiment is a list of grids. The user's words replace theirs of the same key."""
    own = [word for word in words if not word.startswith("experiment=")]
    if not (names := [word.partition("=")[2] for word in words if word not in own]):
        return [own]
    paths = {path.stem: path for path in sorted((CONF_DIR / "experiment").glob("*.yaml"))}
    if names[-1] not in paths:
        raise TwopflError(f"Unknown experiment {names[-1]!r}. Choose from: {', '.join(paths)}.")
    keys = {word.partition("=")[0] for word in own}
    return [
        [word for word in grid.split() if word.partition("=")[0] not in keys] + own
        for grid in yaml.safe_load(paths[names[-1]].read_bytes())
    ]


def _run_grid(parent: Path, words: list[str]) -> bool:
    """Whether every job succeeded."""
    swept = {override.key_or_group for override in parse(words) if override.is_sweep_override()}
    scratch = QuotedString(str(parent / ".hydra"), Quote.single).with_quotes()

    def task(config: DictConfig) -> None:
        _run_job(parent, swept, config)

    # Hydra's plug-ins are reached only through hydra.main, which reads the command line.
    sys.argv[1:] = ["-m", f"hydra.sweep.dir={scratch}", *words]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hand failures to us, in place of a traceback.
    try:
        hydra.main(str(CONF_DIR), "config", version_base="1.3")(task)()
    except _JobFailed:
        return False
    return True


class _JobFailed(Exception):
    pass


def _check_choices(overrides: list[Override]) -> Settings:
    """Try each swept value once, so that a slip in the last does not surface hours later."""
    if any(one.key_or_group == "out" and one.is_sweep_override() for one in overrides):
        raise TwopflError("With -m, out= is the parent of all the runs. Give it one value.")
    choices = [
        [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
        if override.is_sweep_override()
        else [str(override.input_line)]
        for override in overrides
    ]
    first = [words[0] for words in choices]
    for position, words in enumerate(choices):
        for word in words[1:]:
            compose([*first[:position], word, *first[position + 1 :]])
    return compose(first)


def _run_job(parent: Path, swept: set[str], config: DictConfig) -> None:
    words = HydraConfig.get().overrides.task
    label = " ".join(word for word in words if word.partition("=")[0].lstrip("+") in swept)
    try:
        run_once(parent, label, validate(config))
    except TwopflError as error:
        print(f"Error in {label}: {error}", file=sys.stderr, flush=True)
        raise _JobFailed from error


def run_once(parent: Path, label: str, settings: Settings) -> Path:
    """Run a job in a folder of its own under `parent`, or as much of it as is not yet done."""
    print(f"\n{label}", flush=True)
    folder = parent / _folder_name(label, settings)
    if (folder / RESULT).exists():
        print(f"Already finished: {folder}", flush=True)
        return folder
    launch(settings.but(out=str(folder), resume=True))
    return folder


def _folder_name(label: str, settings: Settings) -> str:
    digest = hashlib.sha256(settings.model_dump_json(exclude=set(OPERATIONAL)).encode()).hexdigest()
    readable = re.sub(r"[^\w.=+-]+", "_", label)[:150]
    return f"{readable}-{digest[:8]}".lstrip("-")
