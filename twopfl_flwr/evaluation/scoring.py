"""Scores from counts that add up over sites.

Importing scikit-learn for them would cost every job over a second, so tests compare them with it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from twopfl_flwr.data.images import Integers, Labelled
from twopfl_flwr.evaluation import intervals
from twopfl_flwr.evaluation.decision import Decision, losses, margins
from twopfl_flwr.evaluation.intervals import MOMENTS, Estimate
from twopfl_flwr.learning.network import Network
from twopfl_flwr.outcomes import Calibration, ClassScores, Scores
from twopfl_flwr.statistics import Declared, Floats, Statistic, Statistics

CALIBRATION_BINS = 15
_ROC_EDGES = 1 / (1 + np.exp(-np.linspace(-8, 8, 65)))
_BY_CLASS = ("sensitivity", "specificity", "ppv", "npv", "jaccard")
_NEAR_CHANCE = 0.05


@dataclass(frozen=True)
class Scored:
    """A model's answers on labelled images."""

    probabilities: Floats
    predicted: Integers
    labels: Integers
    patients: Integers  # Numbered from 0. Copies of an image count as one patient too.

    @classmethod
    def of(
        cls,
        network: Network,
        parts: Sequence[Labelled],
        decision: Decision | None = None,
        classes: Sequence[str] = (),
    ) -> Self:
        decision = decision or Decision()
        probabilities = decision.probabilities(np.concatenate([logits(network, p) for p in parts]))
        return cls.against(parts, probabilities, decision.choose(probabilities, classes))

    @classmethod
    def against(cls, parts: Sequence[Labelled], probabilities: Floats, predicted: Integers) -> Self:
        patients, count = [], 0
        for part in parts:
            own = np.arange(len(part)) if part.groups is None else part.groups
            patients.append(count + np.unique(own, return_inverse=True)[1])
            count += len(part)
        labels = np.concatenate([part.labels for part in parts])
        return cls(probabilities, predicted, labels, np.concatenate(patients))

    @property
    def right(self) -> NDArray[np.bool_]:
        return np.equal(self.predicted, self.labels)

    def hits(self) -> Floats:
        return _table(self.labels, self.right, (self.probabilities.shape[1], 2))

    def moments(self) -> Floats:
        return intervals.moments(self.right, self.patients)

    def details(self) -> Statistics:
        """All that `scores` needs."""
        labels, (images, classes) = self.labels, self.probabilities.shape
        probabilities, patients = np.nan_to_num(self.probabilities), self.patients
        confidence = probabilities[np.arange(images), self.predicted]
        bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
        by_class, spread, roc = [], [], []
        for label in range(classes):
            true, called = labels == label, self.predicted == label
            agrees, among = true == called, (true, ~true, called, ~called, true | called)
            by_class.append([intervals.moments(agrees[one], patients[one]) for one in among])
            spread.append(intervals.area_spread(patients[true], patients[~true]))
            steps = _ROC_EDGES.searchsorted(probabilities[:, label])
            roc.append(_table(steps, true, (len(_ROC_EDGES) + 1, 2)))
        return {
            "correct": self.moments(),
            "confusion": _table(labels, self.predicted, (classes, classes)),
            "by_class": np.array(by_class),
            "calibration": _table(bins, self.right, (CALIBRATION_BINS, 2)),
            "confidence_percent": np.asarray(np.bincount(bins, 100 * confidence, CALIBRATION_BINS)),
            "ranks": ranks(probabilities, labels),
            "rank_spread": np.array(spread),
            "roc": np.array(roc),
        }


def logits(network: Network, data: Labelled) -> Floats:
    if not len(data):
        return np.empty((0, network.spec.classes))
    return network.infer(data.images)[0].double().cpu().numpy()


def predict(network: Network, data: Labelled) -> Floats:
    """Not calibrated."""
    return Decision().probabilities(logits(network, data))


def validation(network: Network, parts: Sequence[Labelled]) -> Statistics:
    """What a `Decision` is fitted to."""
    found = np.concatenate([logits(network, part) for part in parts])
    labels = np.concatenate([part.labels for part in parts])
    return {"losses": losses(found, labels)} | (
        {"margins": margins(found, labels)} if network.spec.classes == 2 else {}
    )


def hits(probabilities: Floats, labels: Integers) -> Floats:
    """By true class, how many predictions are wrong and how many right."""
    return _table(labels, probabilities.argmax(1) == labels, (probabilities.shape[1], 2))


def ranks(probabilities: Floats, labels: Integers) -> Floats:
    """By class, the pairs of a member and a non-member that are ranked wrongly, tied, rightly."""
    counts = np.zeros((probabilities.shape[1], 3))
    for label in np.unique(labels):
        column = probabilities[:, label]
        inside, outside = column[labels == label], np.sort(column[labels != label])
        below, not_above = (outside.searchsorted(inside, side).sum() for side in ("left", "right"))
        counts[label] = len(inside) * len(outside) - not_above, not_above - below, below
    return counts


def declare_moments(images: int, *shape: int) -> Statistic:
    limit = np.prod(shape) * intervals.moments_limit(images)
    return Statistic(shape=(*shape, MOMENTS), limit=limit)


def declare_details(classes: int, images: int) -> Declared:
    return {
        "correct": declare_moments(images),
        "confusion": Statistic(shape=(classes, classes), limit=images, exact=True),
        "by_class": declare_moments(images, classes, len(_BY_CLASS)),
        "calibration": Statistic(shape=(CALIBRATION_BINS, 2), limit=images, exact=True),
        "confidence_percent": Statistic(shape=(CALIBRATION_BINS,), limit=100 * images),
        "ranks": Statistic(shape=(classes, 3), limit=images**2),
        "rank_spread": Statistic(shape=(classes, 2), limit=float(images) ** 4),
        "roc": Statistic(shape=(classes, len(_ROC_EDGES) + 1, 2), limit=classes * images),
    }


def _table(rows: Integers, columns: NDArray[Any], shape: tuple[int, int]) -> Floats:
    table = np.zeros(shape)
    np.add.at(table, (rows, columns.astype(int)), 1)
    return table


def accuracy(hits: Floats | None) -> float | None:
    return float(hits[:, 1].sum() / hits.sum()) if hits is not None and hits.any() else None


def balanced_accuracy(hits: Floats | None) -> float | None:
    if hits is None or not hits.any():
        return None
    occurring = hits[hits.any(1)]
    return float(np.mean(occurring[:, 1] / occurring.sum(1)))


def is_at_chance(hits: Floats) -> bool:
    """By balanced accuracy, which is at chance too if every image is given one class."""
    if (classes := int(hits.any(1).sum())) < 2:
        return False
    return (balanced_accuracy(hits) or 0) < 1 / classes + min(_NEAR_CHANCE, 0.5 / classes)


def is_constant(ranks: Floats) -> bool:
    """Whether every pair of images ties, as when all of a layer's units have died."""
    return bool(0 < ranks[:, 1].sum() == ranks.sum())


def fields(**estimates: Estimate | None) -> dict[str, Any]:
    """Each as result.json has it: NAME and NAME_interval."""
    found: dict[str, Any] = {}
    for name, estimate in estimates.items():
        found |= {name: estimate and estimate.value}
        found |= {f"{name}_interval": estimate and estimate.interval}
    return found


def scores(details: Statistics, classes: Sequence[str]) -> Scores:
    """From the total of some `Scored.details`, of at least one image."""
    correct, counts = details["correct"], details["calibration"]
    by_class = [
        dict(zip(_BY_CLASS, map(intervals.proportion, moments), strict=True))
        | {"auc": intervals.area(pairs, spread)}
        for moments, pairs, spread in zip(
            details["by_class"], details["ranks"], details["rank_spread"], strict=True
        )
    ]

    def mean(parts: Sequence[Estimate | None], shared: bool) -> Estimate | None:
        return intervals.mean_of(known, shared) if (known := list(filter(None, parts))) else None

    overlaps = filter(None, [one.pop("jaccard") for one in by_class])
    f1 = [Estimate(*(2 * share / (1 + share) for share in overlap)) for overlap in overlaps]
    promised = details["confidence_percent"] / 100
    design_effect = correct[1] / intervals.effective_size(correct)
    confusion = np.rint(details["confusion"]).astype(int)
    described = [
        ClassScores(name=name, images=int(row.sum()), roc=_curve(roc), **fields(**one))
        for name, row, roc, one in zip(classes, confusion, details["roc"], by_class, strict=True)
    ]
    return Scores(
        **fields(
            accuracy=intervals.proportion(correct),
            balanced_accuracy=mean([one["sensitivity"] for one in by_class], shared=False),
            macro_f1=mean(f1, shared=True),
            auc=mean([one["auc"] for one in by_class], shared=True),
            calibration_error=intervals.calibration_error(counts, promised, design_effect),
        ),
        images=round(correct[1]),
        patients=round(correct[0]),
        recall=[one.sensitivity for one in described],
        by_class=described,
        classes=list(classes),
        confusion=confusion.tolist(),
        calibration=Calibration(
            images=np.rint(counts.sum(1)).astype(int).tolist(),
            correct=np.rint(counts[:, 1]).astype(int).tolist(),
            promised=promised.tolist(),
        ),
    )


def _curve(counts: Floats) -> list[tuple[float, float]]:
    """`counts` are of other classes' images and of this one's, by step of its probability."""
    if not counts.sum(0).all():
        return []
    rates = counts[counts.any(1)][::-1].cumsum(0) / counts.sum(0)
    return [(0, 0), *map(tuple, rates.round(4).tolist())]
