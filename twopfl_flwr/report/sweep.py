"""The report on many runs."""

from collections.abc import Sequence

from twopfl_flwr.report import comparison, drawing, poster, price
from twopfl_flwr.report.groups import (
    Families,
    Group,
    Method,
    by_method,
    by_setting,
    families,
    mean_and_deviation,
)
from twopfl_flwr.report.naming import setting_names
from twopfl_flwr.report.page import Page
from twopfl_flwr.report.runs import Run
from twopfl_flwr.report.tables import Table


def page(runs: Sequence[Run], problems: list[str]) -> Page:
    groups = by_setting(runs)
    notes = problems + [
        f"{run.folder} is unfinished, and left out." for run in runs if not run.result
    ]
    if not groups:
        return Page("Sweep", "No run has finished yet.", [], notes)
    settings, budgets = families(groups), price.budget_sweeps(groups)
    if len(settings) > drawing.MAX_SETTINGS:
        notes.append(f"Figures show at most {drawing.MAX_SETTINGS} settings; tables have all.")
    parts = [
        *price.parts(budgets),
        *comparison.parts(settings),
        _summary(groups),
        *poster.parts(settings),
    ]
    return Page("Sweep", price.answer(budgets) or _answer(groups, settings), parts, notes)


def _answer(groups: list[Group], settings: Families) -> str:
    """Gives ranges and calls no setting the best, as that choice belongs to validation data."""
    found = [
        (method.name, _accuracies(own), _gains(method, settings))
        for method, own in by_method(groups).items()
        if method.is_semi_supervised
    ]
    if len(found) > 1:
        ranges = (
            f"{name} {accuracy}" + (f" ({gain})" if gain else "") for name, accuracy, gain in found
        )
        key = ", and points gained over labels alone" if any(gain for *_, gain in found) else ""
        return f"Accuracy by method{key}: {'; '.join(ranges)}."
    name, accuracy, gain = found[0] if found else ("The runs", _accuracies(groups), "")
    added = f" Unlabelled images added {gain} points to labels alone." if gain else ""
    return f"{name} reached {accuracy} accuracy.{added}"


def _accuracies(groups: list[Group]) -> str:
    return _range([group.accuracy.mean for group in groups], ".2f") + "%"


def _gains(method: Method, settings: Families) -> str:
    """Over labels alone on the same setting. Empty if no setting has both."""
    gains = [
        group.accuracy.mean - baseline.accuracy.mean
        for family in settings.values()
        for group in family
        for baseline in family
        if group.method == method and baseline.method.settings.is_labels_only
    ]
    return _range(gains, "+.2f") if gains else ""


def _range(shares: list[float], form: str) -> str:
    return " to ".join(dict.fromkeys(format(100 * end, form) for end in (min(shares), max(shares))))


def _summary(groups: list[Group]) -> Table:
    names = setting_names([group.identity for group in groups])
    rows = [
        [
            name,
            ", ".join(str(run.settings.seed) for run in group.runs),
            f"{group.labels:,.0f}",
            str(group.accuracy),
            mean_and_deviation(result.balanced_accuracy for result in group.results),
            mean_and_deviation(result.val_accuracy for result in group.results),
        ]
        for name, group in zip(names, groups, strict=True)
    ]
    header = ["Setting", "Seeds", "Labels", "Accuracy", "Balanced", "Validation"]
    return Table("results", "Mean ± standard deviation over seeds, in %", header, rows)
