"""Checks a reply against what was asked and what its sender holds, before any of it is used."""

import numpy as np
from flwr.app import RecordDict
from numpy.typing import NDArray

from twopfl_flwr.messages import (
    BALANCE_UNITS,
    CONFIDENCE_BINS,
    FIT_SAMPLE,
    LARGEST_LEAD,
    Profile,
    Report,
    Scores,
    Task,
    Weights,
    weights_in,
)
from twopfl_flwr.scoring import CALIBRATION_BINS

# Far beyond any trained weight or variance, and far below where float32 overflows.
_LARGEST_WEIGHT = 1e9


class Unsound(Exception):
    """Says why a reply is dropped, in our own words and never the sender's."""


def vet(
    content: RecordDict, task: Task, client: Profile, variances: NDArray[np.bool_]
) -> tuple[Report, Weights | None]:
    try:
        report = Report.unpack(content)
        weights = weights_in(content) if report.update else None
        possible = _counts_are_possible(report, task, client)
    except Exception as error:  # Whatever a reply holds, it must not end the run.
        raise Unsound("its reply is malformed") from error
    if not possible:
        raise Unsound("its counts are impossible")
    if weights is not None:
        if weights.shape != variances.shape or weights.dtype != np.float32:
            raise Unsound("its weights have the wrong shape or type")
        # NaN fails every comparison.
        if not -_LARGEST_WEIGHT < weights.min() <= weights.max() < _LARGEST_WEIGHT:
            raise Unsound("its weights hold NaN, infinity or huge values")
        if (weights[variances] < 0).any():
            raise Unsound("its weights hold a negative variance")
    return report, weights


def _counts_are_possible(report: Report, task: Task, client: Profile) -> bool:
    classes = len(client.labels_by_class)
    shape, checks = (classes, CONFIDENCE_BINS), []
    if update := report.update:
        recipe, training = task.settings.recipe, task.training
        checks += [
            training is not None,
            update.true_labels <= client.labelled,
            update.pseudo_labels <= (client.unlabelled if training and training.thresholds else 0),
            update.true_labels + update.pseudo_labels > 0,
            update.images_trained <= recipe.alone * recipe.max_steps * recipe.batch_size,
        ]
    for counts in filter(None, (report.pseudo_labels, report.survey)):
        checks.append((counts.correct or 0) <= counts.accepted <= counts.unlabelled)
        checks.append(counts.unlabelled == client.unlabelled)
    if report.confidence is not None:
        checks.append(_is_table(report.confidence, shape, client.unlabelled))
    if report.predicted is not None or report.confidence is not None:
        checks.append(_is_table([report.predicted or []], (1, classes), client.unlabelled))
    if report.contests is not None:
        rows = np.array(report.contests)
        checks += [task.contests, rows[:, 3].sum() == client.unlabelled]
        checks.append(bool((rows[:, :3] < [classes, classes, LARGEST_LEAD + 1]).all()))
    if balance := report.balance:
        weights = np.array([balance.due, balance.given])
        most = BALANCE_UNITS * np.count_nonzero(client.labels_by_class) + classes
        checks += [task.balance, weights.shape == (2, classes), bool(weights.sum(1).max() <= most)]
    if validation := report.validation:
        checks += [
            task.validate_model,
            validation.correct <= validation.images == client.held_out,
            _is_table(validation.labelled, shape, client.held_out),
            np.shape(validation.labelled_correctly) == shape,
            bool(np.less_equal(validation.labelled_correctly, validation.labelled).all()),
        ]
    for scores, images in ((report.test, client.scored_on), (report.val, client.validated_on)):
        checks.append(scores is None or _scores_are_possible(scores, classes, images))
    if report.fit:
        sample = sum(images for *_, images in report.fit.confusion)
        checks += [task.closing, sample <= min(FIT_SAMPLE, client.labelled)]
        checks.append(_scores_are_possible(report.fit, classes, sample))
    checks.append(report.test is None or (report.test.detail is None) == (task.score != "all"))
    return all(checks)


def _scores_are_possible(scores: Scores, classes: int, images: int) -> bool:
    rows = np.array(scores.confusion).reshape(-1, 3)
    if not images or rows[:, 2].sum() != images or rows[:, :2].max() >= classes:
        return False
    if not (detail := scores.detail):
        return True
    steps = np.array([detail.images, detail.correct, np.divide(detail.percents, 100)])
    members = np.bincount(rows[:, 0], rows[:, 2], classes).astype(int)
    return bool(
        steps.shape == (3, CALIBRATION_BINS)
        and sum(detail.images) == images
        and (steps <= steps[0]).all()
        and detail.pairs == (members * (images - members)).tolist()
        and len(detail.ranked_twice) == classes
        and np.less_equal(detail.ranked_twice, np.multiply(detail.pairs, 2)).all()
    )


def _is_table(counts: list[list[int]], shape: tuple[int, int], total: int) -> bool:
    return np.shape(counts) == shape and np.sum(counts) == total
