"""The report on many runs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from twopfl_flwr.errors import listing
from twopfl_flwr.outcomes import percent
from twopfl_flwr.report import comparison, drawing, evidence, poster, price
from twopfl_flwr.report.evidence import Gain
from twopfl_flwr.report.groups import Families, Group, Spread, by_setting, families, scored_on
from twopfl_flwr.report.naming import setting_names
from twopfl_flwr.report.page import Fold, Page, Part
from twopfl_flwr.report.runs import Run, gather
from twopfl_flwr.report.tables import Table


class _Pair(NamedTuple):
    """A semi-supervised method, and labels alone on the same setting."""

    setting: str
    group: Group
    baseline: Group

    @property
    def gain(self) -> Gain:
        return self.group.gain_over(self.baseline)


def page(runs: Sequence[Run], problems: list[str]) -> Page:
    groups = by_setting(runs)
    notes = problems + [
        f"{run.folder} {'has no score, and is' if run.result else 'is unfinished, and'} left out."
        for run in runs
        if not run.is_scored
    ]
    if not groups:
        return Page("Sweep", "No run has finished with a score.", notes=notes)
    settings, budgets = families(groups), price.budget_sweeps(groups)
    if any(group.accuracy.interval for group in groups):
        notes.append(
            "Brackets, bands and bars are 95% intervals. They allow for the number of images "
            "scored, and for the spread over seeds. A difference counts only if its interval "
            "excludes zero."
        )
    if len(settings) > drawing.MAX_SETTINGS:
        notes.append(f"Figures show at most {drawing.MAX_SETTINGS} settings; tables have all.")
    names = setting_names([group.identity for group in groups])
    named, pairs = dict(zip(names, groups, strict=True)), _pairs(settings)
    parts = [
        *_each_warning(named),
        *price.parts(budgets),
        *_gains(pairs, settings),
        *comparison.parts(settings),
        _summary(named),
        *poster.parts(settings),
    ]
    answer, *remarks = [
        *filter(None, [price.answer(budgets)]),
        *_findings(settings, pairs),
        *_caveats(groups),
    ]
    return Page("Sweep", answer, parts, list(_warnings(groups)), remarks, notes)


def _pairs(settings: Families) -> list[_Pair]:
    return [
        _Pair(name, group, baseline)
        for name, family in settings.items()
        for group in family
        for baseline in family
        if group.method.is_semi_supervised and baseline.method.settings.is_labels_only
    ]


def _findings(settings: Families, pairs: list[_Pair]) -> Iterator[str]:
    """Calls no setting the best, as that choice belongs to validation data."""
    if len(settings) == 1:
        (family,) = settings.values()
        for group in [g for g in family if g.method.is_semi_supervised] or family:
            effects = (evidence.unlabelled_effect(p.gain) for p in pairs if p.group is group)
            reached = f"{group.method.name} reached {group.accuracy.in_words} on {group.coverage}."
            yield " ".join([reached, *effects])
        return
    if not pairs:
        yield f"The tables give the accuracy on each of {len(settings):,} settings."
    for method, own in sorted(gather(pairs, lambda pair: pair.group.method).items()):
        found = Counter(pair.gain.finding for pair in own)
        words = {"better": "helped", "worse": "did harm", "cannot tell": "cannot tell"}
        tally = (f"{word} on {found[key]:,}" for key, word in words.items() if found[key])
        yield (
            f"Unlabelled images under {method.name}, on {len(own):,} "
            f"setting{'s' * (len(own) > 1)}: {'; '.join(tally)}."
        )


def _caveats(groups: list[Group]) -> Iterator[str]:
    results = [result for group in groups for result in group.results]
    if absent := Counter(site for result in results for site in result.not_measured):
        always = min(absent.values()) == len(results)
        yield f"Not measured at {listing(sorted(absent))}{'' if always else ', in some runs'}."
    for caveat, runs in Counter(c for result in results for c in result.caveats).items():
        yield caveat if runs == len(results) else f"In {runs} of {len(results)} runs: {caveat}"
    if any(result.format == 1 for result in results):
        yield "Runs from an earlier release have no intervals, so they support no comparison."
    if any(len(group.runs) == 1 and group.accuracy.interval for group in groups):
        yield "Where only one seed ran, the interval leaves out the spread over seeds."


def _warnings(groups: list[Group]) -> Iterator[str]:
    results = [result for group in groups for result in group.results]
    if warned := [result for result in results if result.warnings]:
        sites = sorted({site.name for result in warned for site in result.sites if site.warnings})
        about = f", about {', '.join(sites)}" if sites else ""
        yield (
            f"There are warnings in {len(warned):,} of {len(results):,} runs{about}. "
            "Read a run's own report before using its model."
        )


def _each_warning(named: dict[str, Group]) -> Iterator[Part]:
    rows = [
        [name, str(seed), warning]
        for name, group in named.items()
        for seed, result in group.by_seed.items()
        for warning in result.warnings
    ]
    if rows:
        yield Fold("Every warning", [Table("warnings", "", ["Setting", "Seed", "Warning"], rows)])


def _gains(pairs: list[_Pair], settings: Families) -> Iterator[Table]:
    rows = [
        [p.setting, p.group.method.name, *map(str, (p.group.accuracy, p.baseline.accuracy, p.gain))]
        for p in pairs
    ]
    if rows:
        header = ["Setting", "Method", "Accuracy %", "Labels alone %", "Difference"]
        note = scored_on({pair.setting: settings[pair.setting] for pair in pairs})
        yield Table("gains", "What unlabelled images add", header, rows, note)


def _summary(named: dict[str, Group]) -> Table:
    rows = []
    for name, group in named.items():
        spread = Spread.of(result.accuracy for result in group.results)
        rows.append(
            [
                name,
                ", ".join(map(str, group.by_seed)),
                f"{group.labels:,.0f}",
                group.coverage,
                str(group.accuracy),
                percent(spread.deviation if spread else None),
                *(str(group.score(key) or "–") for key in ("balanced_accuracy", "val_accuracy")),
            ]
        )
    header = ["Setting", "Seeds", "Labels", "Scored on", "Accuracy", "SD", "Balanced", "Validation"]
    note = (
        "SD is the standard deviation of accuracy over seeds. Validation is the accuracy on other "
        "images, those kept for tuning: choose settings by it, and report the accuracy."
    )
    return Table("results", "Means over seeds, in %", header, rows, note)
