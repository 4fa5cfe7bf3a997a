"""Scores a model on labelled images that it never trains on. No decision reads these scores.

Importing scikit-learn for them would cost every job over a second, so tests compare them with it.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from twopfl_flwr.data.images import Integers, Labelled
from twopfl_flwr.learning.network import Network
from twopfl_flwr.messages import Confusion, Detail, Scores
from twopfl_flwr.outcomes import Calibration, Metrics

CALIBRATION_BINS = 15
_NEAR_CHANCE = 0.05


def score(network: Network, data: Labelled, detailed: bool) -> Scores:
    logits, _ = network.infer(data.images)
    return count(logits.double().softmax(1).cpu().numpy(), data.labels, detailed)


def count(probabilities: NDArray[np.float64], labels: Integers, detailed: bool) -> Scores:
    cells = Counter(zip(labels.tolist(), probabilities.argmax(1).tolist(), strict=True))
    detail = _detail(probabilities, labels) if detailed else None
    return Scores(confusion=_rows(cells), detail=detail)


def _rows(cells: Counter[tuple[int, int]]) -> Confusion:
    return [(true, predicted, images) for (true, predicted), images in sorted(cells.items())]


def as_table(confusion: Confusion, classes: int) -> Integers:
    """By true class, then by predicted class."""
    table = np.zeros((classes, classes), np.int64)
    for true, predicted, images in confusion:
        table[true, predicted] += images
    return table


def _detail(probabilities: NDArray[np.float64], labels: Integers) -> Detail:
    confidence, right = probabilities.max(1), probabilities.argmax(1) == labels
    images, correct, percents = (
        np.histogram(confidence, CALIBRATION_BINS, (0, 1), weights=weights)[0].tolist()
        for weights in (None, right.astype(int), 100 * confidence)
    )
    members = np.bincount(labels, minlength=probabilities.shape[1])
    pairs = (members * (len(labels) - members)).tolist()
    ranked_twice = [
        _ranked_twice(column[labels == label], column[labels != label])
        for label, column in enumerate(probabilities.T)
    ]
    return Detail(
        images=images, correct=correct, percents=percents, pairs=pairs, ranked_twice=ranked_twice
    )


def _ranked_twice(inside: NDArray[np.float64], outside: NDArray[np.float64]) -> int:
    """A pair in the right order counts twice, and a tie once."""
    outside = np.sort(outside)
    return int(np.sum(outside.searchsorted(inside, "left") + outside.searchsorted(inside, "right")))


def in_whole_numbers(scores: Scores) -> Scores:
    """A step that holds one image then gives its confidence no closer than to a per cent."""
    if not (detail := scores.detail):
        return scores
    return scores.but(detail=detail.but(percents=np.rint(detail.percents).tolist()))


def total(parts: Sequence[Scores]) -> Scores:
    details = [part.detail.model_dump() for part in parts if part.detail]
    sums = {key: np.sum([one[key] for one in details], 0).tolist() for key in Detail.model_fields}
    cells = Counter[tuple[int, int]]()
    for true, predicted, images in (row for part in parts for row in part.confusion):
        cells[true, predicted] += images
    return Scores(confusion=_rows(cells), detail=Detail(**sums) if details else None)


def accuracy(confusion: Confusion) -> float:
    right = sum(images for true, predicted, images in confusion if true == predicted)
    return right / sum(images for *_, images in confusion)


def is_at_chance(confusion: Confusion) -> bool:
    """By balanced accuracy, which is at chance too if every image is given one class."""
    true, predicted, images = np.array(confusion, int).reshape(-1, 3).T
    members, right = np.bincount(true, images), np.bincount(true, images * (true == predicted))
    recalls = right[members > 0] / members[members > 0]
    if len(recalls) < 2:
        return False
    chance = 1 / len(recalls)
    return bool(recalls.mean() < chance + min(_NEAR_CHANCE, chance / 2))


def is_constant(scores: Scores) -> bool:
    """Whether every pair of images ties, as when all of a layer's units have died."""
    detail = scores.detail
    return detail is not None and any(detail.pairs) and detail.ranked_twice == detail.pairs


def calibration(detail: Detail) -> Calibration:
    promised = [percents / 100 for percents in detail.percents]
    return Calibration(images=detail.images, correct=detail.correct, promised=promised)


def metrics(confusion: Confusion, detail: Detail) -> Metrics:
    table = as_table(confusion, len(detail.pairs))
    with np.errstate(invalid="ignore"):  # A class that does not occur gets NaN.
        recall = table.diagonal() / table.sum(1)
        f1 = 2 * table.diagonal() / (table.sum(0) + table.sum(1))
    aucs = [
        right / (2 * pairs)
        for right, pairs in zip(detail.ranked_twice, detail.pairs, strict=True)
        if pairs
    ]
    gaps = np.abs(np.subtract(detail.correct, calibration(detail).promised))
    return Metrics(
        accuracy=accuracy(confusion),
        balanced_accuracy=np.nanmean(recall),
        macro_f1=np.nanmean(f1),
        recall=[None if np.isnan(share) else share for share in recall],
        auc=float(np.mean(aucs)) if aucs else None,
        calibration_error=gaps.sum() / sum(detail.images),
    )
