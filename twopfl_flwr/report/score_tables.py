"""The tables of scores that the terminal, the report and the model card share."""

from collections.abc import Sequence

from twopfl_flwr.config.schema import Frozen
from twopfl_flwr.outcomes import ClassScores, RunResult, Scores, percent, verdict, with_interval
from twopfl_flwr.report.tables import Table

_UNITS = "in %, with 95% intervals"


def overall(scores: Scores) -> Table:
    names = {
        "accuracy": "Accuracy",
        "balanced_accuracy": "Balanced accuracy",
        "macro_f1": "Macro F1",
        "auc": "AUC",
        "calibration_error": "Calibration error",
    }
    images = f"{sum(map(sum, scores.confusion)):,}"
    row = [images, *_cells(scores, *names)]
    return Table("scores", f"The model, {_UNITS}", ["Images", *names.values()], [row])


def by_class(classes: Sequence[ClassScores]) -> Table:
    names = ["Sensitivity", "Specificity", "PPV", "NPV", "AUC"]
    rows = [[one.name, f"{one.images:,}", *_cells(one, *map(str.lower, names))] for one in classes]
    return Table("classes", f"By class, {_UNITS}", ["Class", "Images", *names], rows)


def by_site(result: RunResult) -> Table:
    rows = []
    for site in result.sites:
        labelled = None if site.labels_by_class is None else sum(site.labels_by_class)
        counts = ("masked" if n is None else f"{n:,}" for n in (labelled, site.unlabelled))
        scores = [f"{site.scored_on:,}", *_cells(site, "accuracy", "balanced_accuracy")]
        if site.accuracy is None:
            scores = ["0", "not measured", "–"]
        rows.append([site.name, site.type, *counts, *scores])
    header = ["Site", "Type", "Labelled", "Unlabelled", "Scored on", "Accuracy", "Balanced"]
    return Table("sites", f"By site, {_UNITS}", header, rows)


def comparison(result: RunResult) -> Table | None:
    """Under compare=true."""
    rows = [
        [
            site.name,
            *_cells(site, "accuracy"),
            *_cells(own, "labels_only"),
            verdict(own.gain_over_labels_only, own.gain_over_labels_only_interval),
            *(["cannot train"] if own.alone is None else _cells(own, "alone")),
            verdict(own.gain_over_alone, own.gain_over_alone_interval),
        ]
        for site in result.sites
        if (own := site.comparison)
    ]
    header = ["Site", "Federation", "Labels only", "Against that", "Alone", "Against that"]
    title = f"Is joining worth it? Accuracy {_UNITS}"
    return Table("joining", title, header, rows) if rows else None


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


def _cells(scores: Frozen, *names: str) -> list[str]:
    return [with_interval(getattr(scores, n), getattr(scores, f"{n}_interval")) for n in names]
