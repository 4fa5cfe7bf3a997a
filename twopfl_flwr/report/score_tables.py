"""The tables of scores that the terminal, the report and the model card share."""

from collections.abc import Sequence

from twopfl_flwr.config.schema import Frozen
from twopfl_flwr.outcomes import (
    ClassScores,
    Comparison,
    RunResult,
    Scores,
    SiteResult,
    percent,
    verdict,
    with_interval,
)
from twopfl_flwr.report.evidence import images_scored, score
from twopfl_flwr.report.tables import Table

_UNITS = "in %, with 95% intervals"
_NOT_MEASURED = "not measured"


def overall(scores: Scores) -> Table:
    names = {
        "accuracy": "Accuracy",
        "balanced_accuracy": "Balanced accuracy",
        "macro_f1": "Macro F1",
        "auc": "AUC",
        "calibration_error": "Calibration error",
    }
    names = {key: name for key, name in names.items() if score(scores, key)}
    row = [count(images_scored(scores) or None), *_cells(scores, *names)]
    return Table("scores", f"The model, {_units(scores)}", ["Images", *names.values()], [row])


def by_class(classes: Sequence[ClassScores]) -> Table:
    names = ["Sensitivity", "Specificity", "PPV", "NPV", "AUC"]
    rows = [[one.name, f"{one.images:,}", *_cells(one, *map(str.lower, names))] for one in classes]
    return Table("classes", f"By class, {_UNITS}", ["Class", "Images", *names], rows)


def by_site(result: RunResult) -> Table:
    rows = []
    for site in result.sites:
        labelled = None if site.labels_by_class is None else sum(site.labels_by_class)
        accuracy = _accuracy(site, result)
        scored_on = 0 if accuracy == _NOT_MEASURED else site.scored_on or None
        counts = map(count, (labelled, site.unlabelled, scored_on))
        rows.append(
            [site.name, site.type or "–", *counts, accuracy, *_cells(site, "balanced_accuracy")]
        )
    header = ["Site", "Type", "Labelled", "Unlabelled", "Scored on", "Accuracy", "Balanced"]
    return Table("sites", f"By site, {_units(result)}", header, rows)


def comparison(result: RunResult) -> Table | None:
    """Under compare=true."""
    if not any(site.comparison for site in result.sites):
        return None
    rows = [[site.name, _accuracy(site, result), *_arms(site.comparison)] for site in result.sites]
    header = ["Site", "Federation", "Labels only", "Gain over it", "Alone", "Gain over it"]
    return Table("joining", f"Is joining worth it? Accuracy {_UNITS}", header, rows)


def by_phase(result: RunResult) -> Table:
    phases = result.phases
    rows = [
        ["Accuracy %", *(_cells(phase, "accuracy")[0] for phase in phases)],
        ["LDR %", *(percent(phase.ldr) for phase in phases)],
    ]
    if any(phase.threshold is not None for phase in phases):
        rows += [
            ["Pseudo-labelled %", *(percent(phase.pseudo_label_ratio) for phase in phases)],
            ["  of which right %", *(percent(phase.pseudo_label_accuracy) for phase in phases)],
            ["φ", *("–" if p.threshold is None else f"{p.threshold:.2f}" for p in phases)],
        ]
    rows.append(["Rounds", *(str(phase.rounds) for phase in phases)])
    return Table("phases", "By phase", ["", *(phase.name for phase in phases)], rows)


def count(images: int | None) -> str:
    return "masked" if images is None else f"{images:,}"


def _accuracy(site: SiteResult, result: RunResult) -> str:
    """Or why the server does not know it."""
    if own := score(site):
        return str(own)
    if site.name in result.measured_at:
        return "only in the total"
    is_unmeasured = site.name in result.not_measured or site.scored_on == 0
    return _NOT_MEASURED if is_unmeasured else "not shared"


def _arms(own: Comparison | None) -> list[str]:
    if not own:
        return ["–"] * 4
    return [
        *_cells(own, "labels_only"),
        verdict(own.gain_over_labels_only, own.gain_over_labels_only_interval),
        str(score(own, "alone") or "cannot train"),
        verdict(own.gain_over_alone, own.gain_over_alone_interval),
    ]


def _units(scores: Scores) -> str:
    return _UNITS if scores.accuracy_interval else "in %"


def _cells(scores: Frozen, *names: str) -> list[str]:
    return [with_interval(getattr(scores, n), getattr(scores, f"{n}_interval")) for n in names]
