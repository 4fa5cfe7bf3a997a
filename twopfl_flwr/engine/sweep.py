"""`twopfl run -m`: Hydra's multirun, with one folder a job, and finished jobs skipped."""

import hashlib
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override, Quote, QuotedString
from omegaconf import DictConfig

from twopfl_flwr.config.compose import CONF_DIR, compose, parse, quote_values, validate
from twopfl_flwr.config.schema import OPERATIONAL, Settings, user_path
from twopfl_flwr.engine.launch import launch
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.layout import RESULT


def sweep(words: Sequence[str]) -> None:
    words = quote_values(words)
    overrides = parse(words)
    if any(
        override.key_or_group == "out" and override.is_sweep_override() for override in overrides
    ):
        raise TwopflError("With -m, out= is the parent of all the runs. Give it one value.")
    out = _check_choices(overrides).out or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-sweep"
    parent = user_path(out).absolute()
    swept = {override.key_or_group for override in overrides if override.is_sweep_override()}
    scratch = QuotedString(str(parent / ".hydra"), Quote.single).with_quotes()

    def task(config: DictConfig) -> None:
        _run_job(parent, swept, config)

    # Hydra's plug-ins are reached only through hydra.main, which reads the command line.
    sys.argv[1:] = ["-m", f"hydra.sweep.dir={scratch}", *words]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hand failures to us, in place of a traceback.
    try:
        hydra.main(str(CONF_DIR), "config", version_base="1.3")(task)()
    except _JobFailed as error:
        raise TwopflError(
            "Some jobs failed; each is named above. Run the sweep again to retry only those."
        ) from error


class _JobFailed(Exception):
    pass


def _check_choices(overrides: list[Override]) -> Settings:
    """Try each swept value once, so that a slip in the last does not surface hours later."""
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
