"""Turns an exchange's sums into the records of rounds.jsonl and result.json."""

from typing import Any

from twopfl_flwr.evaluation import scoring
from twopfl_flwr.messages import Federation, Task
from twopfl_flwr.outcomes import PhaseRecord, RoundRecord
from twopfl_flwr.strategy.exchange import Exchange


def of_round(
    task: Task, exchange: Exchange, counts: Federation, rounds: int, seconds: float
) -> RoundRecord:
    totals, plan = exchange.totals, task.plan
    labelling = _labelling(task, exchange, "pseudo_labels", counts)
    if not (plan.thresholds or totals["pseudo_labels"].any()):
        labelling = dict.fromkeys(labelling)
    return RoundRecord(
        round=task.round.number,
        rounds=rounds,
        phase=plan.phase,
        threshold=_mean(plan.thresholds),
        class_thresholds=plan.thresholds,
        threshold_reason=plan.reason,
        held_out_accuracy=scoring.accuracy(totals["held_out"]),
        **labelling,
        clients=len(exchange.trained),
        missing=sorted(exchange.missing),
        images_trained=int(totals["images_trained"]),
        bytes=exchange.bytes,
        seconds=seconds,
        cpu_seconds=totals["seconds"].sum() or None,
    )


def of_phase(
    task: Task, exchange: Exchange, counts: Federation, name: str, rounds: int
) -> PhaseRecord:
    """From the exchange that sent out the phase's final model."""
    labelling = _labelling(task, exchange, "phase_pseudo_labels", counts)
    threshold = _mean(task.phase_thresholds)
    return PhaseRecord(name=name, rounds=rounds, threshold=threshold, **labelling)


def _labelling(
    task: Task, exchange: Exchange, statistic: str, counts: Federation
) -> dict[str, Any]:
    """LDR is a share of all images, even of those at clients that the method leaves out."""
    rejected, unchecked, wrong, right = exchange.totals[statistic]
    accepted, federation = unchecked + wrong + right, task.federation
    ratio = accepted / max(accepted + rejected, 1)
    images = max(counts.labelled + counts.unlabelled, 1)
    return {
        "ldr": (federation.labelled + ratio * federation.unlabelled) / images,
        "pseudo_label_ratio": ratio,
        "pseudo_label_accuracy": right / (wrong + right) if wrong + right else None,
    }


def _mean(thresholds: list[float] | None) -> float | None:
    return round(sum(thresholds) / len(thresholds), 6) if thresholds else None
