"""Scores from counts that add up over sites.

Importing scikit-learn for them would cost every job over a second, so tests compare them with it.
"""

import numpy as np

from twopfl_flwr.data.images import Integers, Labelled
from twopfl_flwr.learning.network import Network
from twopfl_flwr.outcomes import Calibration, Metrics
from twopfl_flwr.statistics import Declared, Floats, Statistic, Statistics

CALIBRATION_BINS = 15
_NEAR_CHANCE = 0.05


def predict(network: Network, data: Labelled) -> Floats:
    return network.infer(data.images)[0].double().softmax(1).cpu().numpy()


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


def details(probabilities: Floats, labels: Integers) -> Statistics:
    """All that `metrics` needs."""
    classes = probabilities.shape[1]
    confidence, predicted = np.nan_to_num(probabilities.max(1)), probabilities.argmax(1)
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    return {
        "confusion": _table(labels, predicted, (classes, classes)),
        "calibration": _table(bins, predicted == labels, (CALIBRATION_BINS, 2)),
        "confidence_percent": np.asarray(np.bincount(bins, 100 * confidence, CALIBRATION_BINS)),
        "ranks": ranks(probabilities, labels),
    }


def declare_details(classes: int, images: int) -> Declared:
    return {
        "confusion": Statistic(shape=(classes, classes), limit=images, exact=True),
        "calibration": Statistic(shape=(CALIBRATION_BINS, 2), limit=images, exact=True),
        "confidence_percent": Statistic(shape=(CALIBRATION_BINS,), limit=100 * images),
        "ranks": Statistic(shape=(classes, 3), limit=images**2),
    }


def _table(rows: Integers, columns: Integers, shape: tuple[int, int]) -> Floats:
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


def calibration(details: Statistics) -> Calibration:
    counts = details["calibration"].astype(int)
    return Calibration(
        images=counts.sum(1).tolist(),
        correct=counts[:, 1].tolist(),
        promised=(details["confidence_percent"] / 100).tolist(),
    )


def metrics(details: Statistics) -> Metrics:
    table, pairs = details["confusion"], details["ranks"][details["ranks"].any(1)]
    with np.errstate(invalid="ignore"):  # A class that does not occur gets NaN.
        recall = table.diagonal() / table.sum(1)
        f1 = 2 * table.diagonal() / (table.sum(0) + table.sum(1))
    gaps = np.abs(details["calibration"][:, 1] - details["confidence_percent"] / 100)
    return Metrics(
        accuracy=table.trace() / table.sum(),
        balanced_accuracy=np.nanmean(recall),
        macro_f1=np.nanmean(f1),
        recall=[None if np.isnan(share) else share for share in recall],
        auc=float(np.mean(pairs @ [0, 0.5, 1] / pairs.sum(1))) if len(pairs) else None,
        calibration_error=gaps.sum() / table.sum(),
    )
