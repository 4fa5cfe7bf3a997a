"""Settings that format 1 stored and that no longer exist."""

import logging
from typing import Any

from twopfl_flwr.config.schema import Recipe
from twopfl_flwr.errors import TwopflError, listing

log = logging.getLogger(__name__)
UPGRADE_STEP = 'See "Removed settings" in CHANGELOG.md'
# Keys under `recipe`, each with the value at which it made no difference.
_REMOVED: dict[str, Any] = {"scarce": 0, "balance": 0, "unmix": False, "alone": 1}
_REPLACED = ("schedule", "back_off", "labelling.anchor", "labelling.fit_shares")


def refuse(key: str) -> None:
    if key in (f"recipe.{name}" for name in (*_REMOVED, *_REPLACED)):
        raise TwopflError(f"{key} has been removed. {UPGRADE_STEP} for the upgrade step.")


def migrate(config: Any) -> Any:
    """`recipe.removed` keeps what the run used, so that no report takes it for a run of today."""
    recipe = config["recipe"]
    if "unmix" not in recipe:
        return config
    used = {key: value for key, idle in _REMOVED.items() if (value := recipe.pop(key)) != idle}
    labelling = {key: recipe["labelling"].pop(key) for key in ("anchor", "fit_shares")}
    recipe["labelling"]["align"] = any(labelling.values())
    if any(labelling.values()):
        used |= {f"labelling.{key}": value for key, value in labelling.items()}
    if (backs_off := recipe.pop("back_off")) or recipe["hold_out"]:
        used["back_off"] = backs_off
    del recipe["schedule"]
    if config["threshold"]["schedule"] == "tuned":
        used["schedule"] = "tuned"
    recipe["removed"] = used
    return config


def warn_if_changed(recipe: Recipe, verb: str) -> None:
    if recipe.removed:
        log.warning(
            "This run %s under a changed recipe: %s no longer apply as they did. %s",
            verb,
            listing(f"recipe.{key}={value}" for key, value in recipe.removed.items()),
            UPGRADE_STEP,
        )
