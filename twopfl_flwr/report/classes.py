"""A run's scores and ROC curves by class, over all sites and at each."""

from collections.abc import Iterator, Sequence

from twopfl_flwr.outcomes import ClassScores, RunResult, SiteResult, with_interval
from twopfl_flwr.report import drawing, score_tables
from twopfl_flwr.report.drawing import Plot
from twopfl_flwr.report.evidence import coverage
from twopfl_flwr.report.page import ClassTable, Fold, Part
from twopfl_flwr.report.tables import Table

_MOST_OPEN = 10  # Rows, or sites, that show without unfolding.
_MOST_CURVES = 8
_MOST_SITE_ROWS = 2_000  # Of all sites together.
_KEY = (
    "Each class is scored against the rest. The predictive values, PPV and NPV, hold only where "
    "the classes are as common as here. The dot on a ROC curve is the operating point."
)


def overall(result: RunResult) -> Iterator[Part]:
    if not (classes := result.by_class):
        return
    scored_on = f"On {coverage([result])}."
    if len(classes) <= _MOST_OPEN:
        yield _table("classes", classes, f"{scored_on} {_KEY}")
    else:
        weakest = _weakest(classes, _MOST_OPEN // 2)
        yield _table("", weakest, f"{scored_on} {_selection(weakest, classes)} {_KEY}")
        yield Fold(f"All {len(classes):,} classes", [_table("classes", classes, scored_on)])
    if drawn := [one for one in classes if one.roc]:
        shown = _weakest(drawn, _MOST_CURVES)
        yield _plot(shown, f"{scored_on} {_selection(shown, drawn)}".strip())


def by_site(result: RunResult) -> list[Part]:
    folds: list[Part] = [
        Fold(
            f"By class at {site.name}",
            [
                _table(
                    "",
                    shown,
                    f"On {sum(one.images for one in site.by_class):,} images at {site.name}. "
                    f"{_selection(shown, site.by_class)}",
                )
            ],
        )
        for site, shown in _at_sites(result)
    ]
    if len(folds) > _MOST_OPEN:
        return [Fold(f"By class at each of {len(folds):,} sites", folds)]
    return folds


def by_site_as_one(result: RunResult) -> list[Table]:
    """For export."""
    rows = [
        [site.name, *row]
        for site, shown in _at_sites(result)
        for row in score_tables.by_class(shown).rows
    ]
    header = ["Site", *score_tables.by_class([]).header]
    return [Table("classes-by-site", "By site and class", header, rows)] if rows else []


def _at_sites(result: RunResult) -> list[tuple[SiteResult, Sequence[ClassScores]]]:
    sites = [site for site in result.sites if site.by_class]
    return [(s, _weakest(s.by_class, max(_MOST_SITE_ROWS // len(sites), 2))) for s in sites]


def _weakest(classes: Sequence[ClassScores], most: int) -> Sequence[ClassScores]:
    if len(classes) <= most:
        return classes
    return sorted(classes, key=lambda one: (one.sensitivity is None, one.sensitivity))[:most]


def _selection(shown: Sequence[ClassScores], classes: Sequence[ClassScores]) -> str:
    if len(shown) == len(classes):
        return ""
    return (
        f"These {len(shown):,} of {len(classes):,} classes had the lowest sensitivity; "
        "result.json has all."
    )


def _table(name: str, classes: Sequence[ClassScores], note: str) -> ClassTable:
    table = score_tables.by_class(classes)
    return ClassTable(name, table.title, table.header, table.rows, note.strip(), classes=classes)


def _plot(classes: Sequence[ClassScores], note: str) -> Plot:
    figure, (axes, key) = drawing.panels(2, 4, columns=2)
    axes.plot([0, 100], [0, 100], color="grey", linestyle=":")
    for index, one in enumerate(classes):
        area = with_interval(one.auc, one.auc_interval)
        look = drawing.look(index, f"{drawing.short(one.name, 24)}: AUC {area}")
        axes.plot(
            [100 * x for x, _ in one.roc], [100 * y for _, y in one.roc], markevery=[], **look
        )
        if one.specificity is not None and one.sensitivity is not None:
            del look["label"]
            axes.plot(100 - 100 * one.specificity, 100 * one.sensitivity, **look)
    axes.set(xlabel="100 − specificity %", ylabel="Sensitivity %", box_aspect=1)
    key.legend(*axes.get_legend_handles_labels(), loc="center left").set_in_layout(False)
    key.set_axis_off()
    return Plot("roc", "ROC curves", figure, note)
