"""How a run's training went, by round and by phase."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from twopfl_flwr.outcomes import RoundResult, RunResult
from twopfl_flwr.report import drawing, score_tables
from twopfl_flwr.report.drawing import Plot
from twopfl_flwr.report.evidence import coverage, score
from twopfl_flwr.report.runs import Run
from twopfl_flwr.report.tables import Table


def parts(run: Run) -> Iterator[Plot | Table]:
    if any(record.accuracy is not None for record in run.rounds):
        yield _accuracy(run)
    if run.result and run.result.phases:
        yield replace(score_tables.by_phase(run.result), note=_scored_on(run))
    if run.makes_pseudo_labels:
        yield _pseudo_labels(run.rounds)
    if run.rounds:
        yield _cost(run.rounds, run.result)


def _scored_on(run: Run) -> str:
    if not (result := run.result):
        return "The images and sites that it covers are recorded when the run finishes."
    if not run.is_scored:
        return ""
    note = f"Accuracy is on {coverage([result])}"
    if result.scored_on == "sites" and any(record.missing for record in run.rounds):
        note += ", less those of a site that missed the round"
    return note + (", before the operating point was set." if result.decision.positive else ".")


def _accuracy(run: Run) -> Plot:
    figure, (axes,) = drawing.panels(1, 3.2)
    drawing.band(axes, 0, "Accuracy", [(record.round, score(record)) for record in run.rounds])
    drawing.mark_phases(axes, run.rounds)
    axes.set_ylabel("Accuracy %")
    band = " The band is the 95% interval." * any(r.accuracy_interval for r in run.rounds)
    return Plot("accuracy", "Accuracy by round", figure, _scored_on(run) + band)


def _pseudo_labels(rounds: Sequence[RoundResult]) -> Plot:
    thresholds = [(r.round, r.threshold) for r in rounds if r.threshold is not None]
    figure, (axes, *below) = drawing.panels(2 if thresholds else 1, 2.4)
    measures = {
        "ldr": "LDR",
        "pseudo_label_ratio": "Pseudo-labelled",
        "pseudo_label_accuracy": "Pseudo-labels that are right",
    }
    for index, (key, label) in enumerate(measures.items()):
        drawing.line(axes, index, label, [(r.round, getattr(r, key)) for r in rounds])
    drawing.mark_phases(axes, rounds)
    axes.set_ylabel("%")
    for phi in below:
        phi.plot(*zip(*thresholds, strict=True), **drawing.look(len(measures), "φ"))
        drawing.round_axis(phi, len(rounds))
        drawing.mark_switches(phi, rounds)
        phi.set(ylabel="φ", ylim=(0, 1.05))
        axes.set_xlabel("")
    drawing.legend_below(figure)
    note = "These describe the training images, and are not scores of the model."
    return Plot("pseudo-labels", "Pseudo-labelling by round", figure, note)


def _cost(rounds: Sequence[RoundResult], result: RunResult | None) -> Table:
    rows = []
    for phase in dict.fromkeys(record.phase for record in rounds):
        own = [record for record in rounds if record.phase == phase]
        seconds, sent = sum(r.seconds for r in own), sum(r.bytes for r in own)
        rows.append(
            [
                phase,
                f"{seconds:,.1f}",
                f"{sent / 1e6:,.1f}",
                f"{sum(r.images_trained for r in own):,}",
            ]
        )
    if result and result.closing_bytes:
        rows.append(["Scoring and delivery", "–", f"{result.closing_bytes / 1e6:,.1f}", "0"])
    return Table("cost", "Time and traffic", ["Phase", "Seconds", "MB", "Images trained on"], rows)
