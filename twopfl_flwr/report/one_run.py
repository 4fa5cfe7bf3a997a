"""The report on one run. It opens with how good the model is, where, and where not to use it."""

from collections.abc import Iterator
from dataclasses import replace

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.errors import listing
from twopfl_flwr.outcomes import RunResult
from twopfl_flwr.report import classes, counts, evidence, score_tables, training
from twopfl_flwr.report.page import Fold, Page, Part, Section
from twopfl_flwr.report.runs import Run, baseline_of
from twopfl_flwr.report.tables import Table

_MOST_SITES = 25  # In a table that is not folded.
_WARNINGS_IN_SIGHT = 4


def page(run: Run) -> Page:
    settings, result = run.settings, run.result
    title = f"{settings.method.label} on" if settings.trains else "An earlier model, scored on"
    title += f" {settings.dataset.source}"
    rows = [[key, str(value)] for key, value in run.identity.items() if key != "method.phases"]
    ending: list[Part] = [
        *training.parts(run),
        Fold("Settings", [Table("settings", "", ["Key", "Value"], rows)]),
    ]
    if not result:
        planned = run.rounds[-1].rounds if run.rounds else sum(settings.rounds)
        answer = f"This run is unfinished, after {len(run.rounds)} of {planned} rounds."
        return Page(title, f"{answer} It has no final score.", ending)
    protection = result.privacy.sentences
    parts = [
        *(_by_site(result) if settings.dataset.source == "sites" else ()),
        *(_scores(result) if run.is_scored else ()),
        *([Section("Privacy", protection)] if protection else ()),
        *counts.holdings(result),
        *ending,
    ]
    return Page(
        f"{title}, with {result.labels:,} labels" if settings.trains and result.labels else title,
        result.headline,
        parts,
        _warnings(result),
        list(_remarks(run, result)),
        only_exported=classes.by_site_as_one(result),
    )


def _scores(result: RunResult) -> Iterator[Part]:
    yield replace(score_tables.overall(result), note=f"On {evidence.coverage([result])}.")
    yield from classes.overall(result)
    yield from classes.by_site(result)
    yield from counts.confusion(result)
    yield from counts.calibration(result)


def _warnings(result: RunResult) -> list[str]:
    """The gravest first: those of sites without a score, then of those with the lowest."""
    warned = sorted((s for s in result.sites if s.warnings), key=lambda s: s.accuracy or 0)
    of_sites = [warning for site in warned for warning in site.warnings]
    others = [warning for warning in result.warnings if warning not in of_sites]
    if len(warned) <= _WARNINGS_IN_SIGHT:
        return [*of_sites, *others]
    names = ", ".join(site.name for site in warned)
    summary = f"Do not use the model at {names} before reading that site's warning, below."
    return [summary, *others, *of_sites]


def _remarks(run: Run, result: RunResult) -> Iterator[str]:
    if point := result.decision.operating_point:
        yield f"Operating point{_aim(run.settings)}. {point}{_at_operating_point(result)}"
    if result.missing:
        yield f"{listing(result.missing)} did not get the final model."
    if not run.is_scored:
        return
    yield from result.caveats
    if result.format == 1:
        yield (
            "This run is from an earlier release, which recorded no intervals and did not check "
            "sites for warnings. Its scores may be far off."
        )
    method = run.settings.method
    is_compared = run.settings.trains and method.uses_unlabelled and not method.reveal_labels
    if is_compared and (base := baseline_of(run)) and (alone := evidence.score(base)):
        seed = run.settings.seed
        yield (
            f"{evidence.unlabelled_effect(evidence.gain({seed: result}, {seed: base}))} At this "
            f"seed, labels alone gave {alone.in_words} on {evidence.coverage([base])}."
        )


def _aim(settings: Settings) -> str:
    """A run that only scores a model does not know it."""
    for name in ("sensitivity", "specificity"):
        if target := getattr(settings.operating_point, name):
            return f", set on validation labels for {100 * target:g}% {name}"
    return ""


def _at_operating_point(result: RunResult) -> str:
    for one in result.by_class:
        if one.name == result.decision.positive:
            found = {name: evidence.score(one, name) for name in ("sensitivity", "specificity")}
            known = [f"{name} {score.in_words}" for name, score in found.items() if score]
            return f" On the scored images, that gives {' and '.join(known)}."
    return ""


def _by_site(result: RunResult) -> Iterator[Part]:
    warned = {site.name for site in result.sites if site.warnings}
    # So that they are on the first screen, however many sites there are.
    result = result.but(sites=sorted(result.sites, key=lambda site: not site.warnings))
    key = (
        "A site of type I has labelled all its images, II some and III none. Balanced accuracy "
        "gives each class the same weight."
    )
    tables = [replace(score_tables.by_site(result), note=key)]
    if joining := score_tables.comparison(result):
        note = (
            "Each site is scored on the same images as in the table by site. Differences are the "
            "federation's gain in points, and count only if their interval excludes zero."
        )
        tables.append(replace(joining, note=note))
    for table in tables:
        shown = replace(table, flagged=warned)
        if len(table.rows) > _MOST_SITES:
            yield Fold(f"{table.title} ({len(table.rows):,} sites)", [replace(shown, title="")])
        else:
            yield shown
