"""Turns `key=value` words into checked settings."""

import difflib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.errors import TwopflError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout and a Flower bundle, beside it.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def compose(words: Sequence[str]) -> Settings:
    words = quote_paths(words)
    for override in parse(words):
        _check_names(override)
    try:
        with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
            return validate(hydra.compose("config", list(words)))
    except HydraException as error:
        raise TwopflError(f"{_first_line(error)}. See docs/configuration.md.") from error


def split_words(line: str) -> list[str]:
    """Cut at spaces outside quotes and brackets."""
    return re.findall(r"""(?:"[^"]*"|'[^']*'|\[[^]]*\]|\S)+""", line)


def quote_paths(words: Sequence[str]) -> list[str]:
    """Hydra's grammar has no bare ~, accents or brackets, but paths do. A comma still sweeps."""
    quoted = []
    for word in words:
        key, _, value = word.partition("=")
        if key in ("out", "dataset.root") and value not in ("", "null") and value[0] not in "'\"":
            paths = (QuotedString(path, Quote.single).with_quotes() for path in value.split(","))
            word = f"{key}={','.join(paths)}"
        quoted.append(word)
    return quoted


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
        return Settings.model_validate(OmegaConf.to_container(config, resolve=True))
    except OmegaConfBaseException as error:
        raise TwopflError(f"{error.full_key}: {_first_line(error)}.") from error
    except ValidationError as error:
        raise TwopflError(_explain(error.errors()[0])) from error


def _check_names(override: Override) -> None:
    key = override.key_or_group
    if override.is_sweep_override():
        raise TwopflError(
            f"{override.input_line} lists several values. Sweep with `twopfl run -m`, "
            "or write a list in square brackets."
        )
    if key.startswith(("rounds.", "threshold.range.")):
        raise TwopflError(f"Give {key.rpartition('.')[0]} whole, as a list in square brackets.")
    if key.startswith(("hydra.", "hydra/")):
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
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _keys(field.annotation, f"{prefix}{name}.")


def _explain(problem: Any) -> str:
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "missing":
        return f"{key} is missing. Give it a value."
    return f"{key}={problem['input']!r} is not valid. {problem['msg']}."


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
