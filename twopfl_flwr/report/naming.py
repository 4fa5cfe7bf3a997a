"""Short names that tell a sweep's settings and methods apart."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from twopfl_flwr.report.runs import Run, gather

# Tried first, because "recipe=poster" makes it needless to list every key under recipe.
_LEADING_KEYS = {
    "dataset.source": "dataset",
    "dataset.name": "dataset.name",
    "protocol.name": "protocol",
    "method": "method",
    "recipe.name": "recipe",
    "model.name": "model",
    "threshold.value": "threshold.value",
    "threshold.schedule": "threshold.schedule",
}


def setting_names(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """For each, the `key=value` words that tell it from the others, or else its dataset."""
    words = _differences(settings, _LEADING_KEYS)
    return numbered(
        " ".join(own) or setting["dataset.source"]
        for own, setting in zip(words, settings, strict=True)
    )


def method_names(runs: Sequence[Run]) -> list[str]:
    """Each run's method label and the arguments that vary under it. Give one seed of each."""
    names: dict[Path, str] = {}
    for label, own in gather(runs, lambda run: run.settings.method.label).items():
        words = _differences([run.section("method.arguments.") for run in own], {})
        names |= {run.folder: " ".join([label, *w]) for run, w in zip(own, words, strict=True)}
    # Variants on one setting that differ in something else, such as their phases, get a number.
    for own in gather(runs, lambda run: run.same_but_for("seed", "method.")).values():
        folders = [run.folder for run in own]
        names.update(zip(folders, numbered(names[folder] for folder in folders), strict=True))
    return [names[run.folder] for run in runs]


def numbered(names: Iterable[str]) -> list[str]:
    """Makes repeated names distinct: a, b, a becomes a, b, a (2)."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return distinct


def _differences(
    settings: Sequence[Mapping[str, Any]], leading: Mapping[str, str]
) -> list[tuple[str, ...]]:
    """A key is named only if it separates two settings that the keys before it did not."""
    words: list[tuple[str, ...]] = [()] * len(settings)
    for key in dict.fromkeys([*leading, *(key for setting in settings for key in setting)]):
        longer = [
            (*own, f"{leading.get(key, key)}={setting.get(key)}".removesuffix(".0"))
            for own, setting in zip(words, settings, strict=True)
        ]
        if len(set(longer)) > len(set(words)):
            words = longer
    return words
