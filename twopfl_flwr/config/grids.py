"""Turns the words of a sweep into checked grids, each of which is one Hydra multirun."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import yaml
from hydra.core.override_parser.types import IntervalSweep, Override

from twopfl_flwr.config.compose import CONF_DIR, compose, parse, quote_values
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.errors import TwopflError

# By the name of its extra.
_PLUG_INS = {
    "joblib": "hydra_joblib_launcher",
    "submitit": "hydra_submitit_launcher",
    "optuna": "hydra_optuna_sweeper",
}
_SEARCH = ["search=true", "hydra.sweeper.direction=maximize"]
_STORAGE = "hydra.sweeper.storage"
_GO_ON = "hydra.sweeper.max_failure_rate=1"
_SAME_DRAWS = "hydra.sweeper.sampler.seed=0"  # So that a repeated search finds its jobs finished.


@dataclass(frozen=True)
class Grids:
    words: list[list[str]]
    swept: set[str]  # The keys that tell jobs apart.
    searching: bool
    first: Settings


def plan(words: Sequence[str]) -> Grids:
    _check_installed(words)
    searching = "hydra/sweeper=optuna" in words
    if searching:
        words = _for_search(words)
    grids = [quote_values(grid) for grid in _expand_experiment(words)]
    overrides = [parse(grid) for grid in grids]
    swept = {one.key_or_group for grid in overrides for one in grid if one.is_sweep_override()}
    if "out" in swept:
        raise TwopflError("With -m, out= is the parent of all the runs. Give it one value.")
    if searching and "seed" in swept:
        raise TwopflError("A search would pick the luckiest seed. Give seed= one value.")
    checked = [_check_choices(grid, searching) for grid in overrides]
    return Grids(grids, swept, searching, checked[0])


def key_of(word: str) -> str:
    return word.partition("=")[0].lstrip("+")


def _check_installed(words: Sequence[str]) -> None:
    for word in words:
        extra = word.partition("=")[2].partition("_")[0]
        module = word.startswith("hydra/") and _PLUG_INS.get(extra)
        if module and not (find_spec("hydra_plugins") and find_spec(f"hydra_plugins.{module}")):
            raise TwopflError(f"{word} needs a plug-in. Install twopfl-flwr[{extra}].")


def _for_search(words: Sequence[str]) -> list[str]:
    for fixed in _SEARCH:
        if any(key_of(word) == key_of(fixed) and word != fixed for word in words):
            raise TwopflError(f"A search maximises validation accuracy. Leave {key_of(fixed)} out.")
    # Hydra's sweeper needs Optuna 2, whose databases need an older SQLAlchemy than Flower does.
    if any(key_of(word) == _STORAGE and not word.endswith("=null") for word in words):
        raise TwopflError(
            "Optuna's storage does not work with the SQLAlchemy that Flower needs. "
            f"Leave {_STORAGE} out. To go on with a search, repeat it with the same out=."
        )
    keys, draws = set(map(key_of, words)), "hydra/sweeper/sampler=grid" not in words
    defaults = [*_SEARCH, _GO_ON, *[_SAME_DRAWS] * draws]
    return [*(word for word in defaults if key_of(word) not in keys), *words]


def _expand_experiment(words: Sequence[str]) -> list[list[str]]:
    """An experiment is a list of grids. A word of the user's replaces theirs, or joins them all."""
    own = [word for word in words if not word.startswith("experiment=")]
    if not (names := [word.partition("=")[2] for word in words if word not in own]):
        return [own]
    paths = {path.stem: path for path in sorted((CONF_DIR / "experiment").glob("*.yaml"))}
    if names[-1] not in paths:
        raise TwopflError(f"Unknown experiment {names[-1]!r}. Choose from: {', '.join(paths)}.")
    grids = [line.split() for line in yaml.safe_load(paths[names[-1]].read_bytes())]
    by_key, used = {key_of(word): word for word in own}, {key_of(w) for g in grids for w in g}
    added = [word for word in own if key_of(word) not in used]
    return [[by_key.get(key_of(word), word) for word in grid] + added for grid in grids]


def _check_choices(overrides: list[Override], searching: bool) -> Settings:
    """Try each swept value once, so that a slip in the last does not surface hours later."""
    choices = [_choices(override, searching) for override in overrides]
    first = [words[0] for words in choices]
    for position, words in enumerate(choices):
        for word in words[1:]:
            compose([*first[:position], word, *first[position + 1 :]], sweeping=True)
    return compose(first, sweeping=True)


def _choices(override: Override, searching: bool) -> list[str]:
    key = override.get_key_element()
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not isinstance(interval := override.value(), IntervalSweep):
        return [f"{key}={value}" for value in override.sweep_string_iterator()]
    if not searching:
        raise TwopflError(f"An interval for {key} needs a search. Add hydra/sweeper=optuna.")
    return [f"{key}={end}" for end in (interval.start, interval.end)]
