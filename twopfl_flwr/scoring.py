"""Scores a model on labelled images that it never trains on. No decision reads these scores.

Importing scikit-learn for them would cost every job over a second, so tests compare them with it.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from twopfl_flwr.data.images import Integers, Labelled
from twopfl_flwr.learning.network import Network
from twopfl_flwr.messages import Confusion, Detail, Scores
from twopfl_flwr.outcomes import Metrics

CALIBRATION_BINS = 15


def score(network: Network, data: Labelled, detailed: bool) -> Scores:
    logits, _ = network.infer(data.images)
    return count(logits.double().softmax(1).cpu().numpy(), data.labels, detailed)


def count(probabilities: NDArray[np.float64], labels: Integers, detailed: bool) -> Scores:
    classes, predicted = probabilities.shape[1], probabilities.argmax(1)
    cells = np.bincount(labels * classes + predicted, minlength=classes**2)
    detail = _detail(probabilities, labels) if detailed else None
    return Scores(confusion=cells.reshape(classes, classes).tolist(), detail=detail)


def _detail(probabilities: NDArray[np.float64], labels: Integers) -> Detail:
    confidence, right = probabilities.max(1), probabilities.argmax(1) == labels
    images, correct, promised = (
        np.histogram(confidence, CALIBRATION_BINS, (0, 1), weights=weights)[0].tolist()
        for weights in (None, right.astype(int), confidence)
    )
    members = np.bincount(labels, minlength=probabilities.shape[1])
    pairs = (members * (len(labels) - members)).tolist()
    ranked_twice = [
        _ranked_twice(column[labels == label], column[labels != label])
        for label, column in enumerate(probabilities.T)
    ]
    return Detail(
        images=images, correct=correct, promised=promised, pairs=pairs, ranked_twice=ranked_twice
    )


def _ranked_twice(inside: NDArray[np.float64], outside: NDArray[np.float64]) -> int:
    """A pair in the right order counts twice, and a tie once."""
    outside = np.sort(outside)
    return int(np.sum(outside.searchsorted(inside, "left") + outside.searchsorted(inside, "right")))


def in_whole_numbers(scores: Scores) -> Scores:
    """A step that holds one image would otherwise give away that image's confidence."""
    if not (detail := scores.detail):
        return scores
    return scores.but(detail=detail.but(promised=np.rint(detail.promised).tolist()))


def total(parts: Sequence[Scores]) -> Scores:
    details = [part.detail.model_dump() for part in parts if part.detail]
    sums = {key: np.sum([one[key] for one in details], 0).tolist() for key in Detail.model_fields}
    return Scores(
        confusion=np.sum([part.confusion for part in parts], 0).tolist(),
        detail=Detail(**sums) if details else None,
    )


def accuracy(confusion: Confusion) -> float:
    return float(np.trace(confusion) / np.sum(confusion))


def metrics(confusion: Confusion, detail: Detail) -> Metrics:
    table = np.array(confusion)
    with np.errstate(invalid="ignore"):  # A class that does not occur gets NaN.
        recall = table.diagonal() / table.sum(1)
        f1 = 2 * table.diagonal() / (table.sum(0) + table.sum(1))
    aucs = [
        right / (2 * pairs)
        for right, pairs in zip(detail.ranked_twice, detail.pairs, strict=True)
        if pairs
    ]
    gaps = np.abs(np.subtract(detail.correct, detail.promised))
    return Metrics(
        accuracy=accuracy(confusion),
        balanced_accuracy=np.nanmean(recall),
        macro_f1=np.nanmean(f1),
        recall=[None if np.isnan(share) else share for share in recall],
        auc=float(np.mean(aucs)) if aucs else None,
        calibration_error=gaps.sum() / sum(detail.images),
    )
