"""Turns `key=value` words into checked settings."""

import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from twopfl_flwr.config import auto_model, private, removed, saved
from twopfl_flwr.config.schema import INTERNAL, OPERATIONAL, Settings
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.host import user_path
from twopfl_flwr.layout import CONFIG

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout and a Flower bundle, beside it.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_PATH_KEYS = ("out", "init", "deployment", "dataset.root", "dataset.test")


def compose(words: Sequence[str], sweeping: bool = False) -> Settings:
    """With resume=true, what the words leave unsaid is as the run in `out` had it."""
    overrides, config = _compose(words, sweeping)
    if OmegaConf.select(config, "resume", throw_on_resolution_failure=False) is True and (
        out := OmegaConf.select(config, "out", throw_on_resolution_failure=False)
    ):
        config = _over_saved(user_path(str(out)) / CONFIG, config, overrides)
    return validate(config)


def repeat(folder: Path, words: Sequence[str]) -> Settings:
    """A run's own settings, for a new run."""
    overrides, given = _compose(words, sweeping=False)
    for override in overrides:
        # Others have settings derived from them, which a saved run no longer shows.
        if override.key_or_group not in {"seed", "dataset.root", *OPERATIONAL}:
            raise TwopflError(f"--from repeats a run, so {override.key_or_group} cannot change.")
    if not (folder / CONFIG).exists():
        raise TwopflError(f"{folder} holds no run. Give --from a run's folder.")
    config = _over_saved(folder / CONFIG, given, overrides)
    config.out = given.out
    if config.engine == "deployment" != saved.read(folder / CONFIG).engine:
        OmegaConf.update(config, "privacy.secure_aggregation", True)
    settings = validate(config)
    removed.warn_if_changed(settings.recipe, "is repeated")
    return settings.but(recipe=settings.recipe.but(removed={}))


def _compose(words: Sequence[str], sweeping: bool) -> tuple[list[Override], DictConfig]:
    words = quote_values(words)
    overrides = parse(words)
    for override in overrides:
        _check_names(override, sweeping)
    try:
        with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
            return overrides, hydra.compose("config", words)
    except HydraException as error:
        raise TwopflError(f"{_first_line(error)}. See docs/configuration.md.") from error


def _over_saved(path: Path, given: DictConfig, overrides: Sequence[Override]) -> DictConfig:
    if not path.exists():
        return given
    config = OmegaConf.create(saved.read(path).model_dump(mode="json"))
    for override in overrides:
        key = override.key_or_group
        if (key, override.value()) == ("model", "auto"):
            continue  # The saved run holds what that chose.
        if (CONF_DIR / key).is_dir():
            key += ".source" if key == "dataset" else ".name"
        OmegaConf.update(config, key, OmegaConf.select(given, key), merge=False)
    return config


def split_words(line: str) -> list[str]:
    """Cut at spaces outside quotes and brackets."""
    return re.findall(r"""(?:"[^"]*"|'[^']*'|\[[^]]*\]|\S)+""", line)


def quote_values(words: Sequence[str]) -> list[str]:
    """Hydra's grammar has no bare ~, accents or brackets, but paths and class names do.

    A comma still sweeps over paths.
    """
    safe = []
    for word in words:
        key, _, value = word.partition("=")
        if key in _PATH_KEYS and value not in ("", "null") and value[0] not in "'\"":
            word = f"{key}={_quote_each(value)}"
        elif key == "dataset.classes" and (bare := re.fullmatch(r"""\[([^]'"]+)]""", value)):
            word = f"{key}=[{_quote_each(bare[1], str.strip)}]"
        safe.append(word)
    return safe


def _quote_each(values: str, tidy: Callable[[str], str] = str) -> str:
    return ",".join(quoted(tidy(one)) for one in values.split(","))


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def parse(words: Sequence[str]) -> list[Override]:
    parser = OverridesParser.create()
    overrides = []
    for word in words:
        try:
            overrides.append(parser.parse_overrides([word])[0])
        except HydraException as error:
            raise TwopflError(
                f"Cannot read {word!r}. Write key=value, as in rounds=[10,7,5]."
            ) from error
    return overrides


def validate(config: DictConfig) -> Settings:
    try:
        if OmegaConf.select(config, "privacy.secure_aggregation", default=False) is None:
            config.privacy.secure_aggregation = config.engine == "deployment"
        settings = Settings.model_validate(OmegaConf.to_container(config, resolve=True))
    except OmegaConfBaseException as error:
        raise TwopflError(f"{error.full_key}: {_first_line(error)}.") from error
    except ValidationError as error:
        raise TwopflError(_explain(error.errors()[0])) from error
    settings = private.resolve(auto_model.resolve(settings, _customised(config)))
    return _with_all_arguments(settings) if settings.method.target else settings


def _customised(config: DictConfig) -> set[str]:
    usual = yaml.safe_load((CONF_DIR / "model/pretrained.yaml").read_bytes())
    keys = usual.keys() - {"defaults", "name"}
    return {key for key in keys if config.model.get(key) != usual[key]}


def _with_all_arguments(settings: Settings) -> Settings:
    """The defaults are saved with the run too, as the method's file may change."""
    from twopfl_flwr.methods import method_class

    method = settings.method
    kind = method_class(method).Arguments
    if unknown := sorted(method.arguments.keys() - kind.model_fields.keys()):
        raise TwopflError(
            f"{method.label} has no argument {unknown[0]!r}. "
            f"It has: {', '.join(kind.model_fields) or 'none'}."
        )
    try:
        arguments = kind.model_validate(method.arguments).model_dump(mode="json")
    except ValidationError as error:
        raise TwopflError(_explain(error.errors()[0], "method.arguments.")) from error
    return settings.but(method=method.but(arguments=arguments))


def _check_names(override: Override, sweeping: bool) -> None:
    key = override.key_or_group
    removed.refuse(key)
    if override.is_sweep_override():
        raise TwopflError(
            f"{override.input_line} lists several values. Sweep with `twopfl run -m`, "
            "or write a list in square brackets."
        )
    if key.startswith(("rounds.", "threshold.range.", "dataset.classes.")):
        raise TwopflError(f"Give {key.rpartition('.')[0]} whole, as a list in square brackets.")
    if not sweeping and key.startswith(("experiment", "hydra.", "hydra/")):
        raise TwopflError(f"{key} is for a sweep. Add -m.")
    if key.startswith(("hydra.", "hydra/", "model.arguments.", "method.arguments.")):
        return
    if (CONF_DIR / key).is_dir():
        options = sorted(path.stem for path in (CONF_DIR / key).glob("[!_]*.yaml"))
        if override.value() not in options:
            raise TwopflError(
                f"Unknown {key} {override.value()!r}. Choose from: {', '.join(options)}."
            )
        return
    keys = list(_keys(Settings))
    # What follows a number indexes a list, which Hydra checks.
    if not any(key == known or key.removeprefix(f"{known}.")[:1].isdigit() for known in keys):
        close = difflib.get_close_matches(key, keys, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "See docs/configuration.md."
        raise TwopflError(f"Unknown setting {key!r}. {hint}")


def _keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        if name not in INTERNAL:
            yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _keys(field.annotation, f"{prefix}{name}.")


def _explain(problem: Any, prefix: str = "") -> str:
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    key = prefix + ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "missing":
        return f"{key} is missing. Give it a value."
    return f"{key}={problem['input']!r} is not valid. {problem['msg']}."


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
