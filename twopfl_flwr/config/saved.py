"""config.yaml: a run's settings as it stored them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from twopfl_flwr.config.removed import migrate
from twopfl_flwr.config.schema import OPERATIONAL, Settings
from twopfl_flwr.errors import TwopflError, listing


def serialise(settings: Settings) -> bytes:
    fields = settings.but(resume=False).model_dump(mode="json")
    return yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, encoding="utf-8")


def read(path: Path) -> Settings:
    try:
        return Settings.model_validate(migrate(yaml.load(path.read_bytes(), yaml.CSafeLoader)))
    except (
        OSError,
        yaml.YAMLError,
        ValidationError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        raise TwopflError(
            f"{path} is damaged, or is not a run's. Restore it, or run the job again."
        ) from error


def identity(settings: Settings) -> dict[str, Any]:
    """By dotted key, the settings that decide what a job computes."""
    ignored = OPERATIONAL if settings.dataset.is_own else OPERATIONAL | {"dataset.root"}
    return {k: v for k, v in _flatten(settings.model_dump(mode="json")) if k not in ignored}


def check_unchanged(before: Settings, now: Settings) -> None:
    old, new = identity(before), identity(now)
    if changed := [key for key in old | new if old.get(key) != new.get(key)]:
        raise TwopflError(
            "Cannot resume with settings that alter training: "
            f"{listing(f'{key} was {old.get(key)} and is now {new.get(key)}' for key in changed)}. "
            "Leave them out, or start a new run in another out=."
        )


def _flatten(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
