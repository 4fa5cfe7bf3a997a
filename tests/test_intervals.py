"""In simulation, each 95% interval covers the truth at least 90% of the time."""

import numpy as np
import pytest
from scipy.special import ndtr
from scipy.stats import binomtest

from twopfl_flwr.evaluation import intervals, noisy, scoring
from twopfl_flwr.evaluation.scoring import Scored
from twopfl_flwr.outcomes import verdict

TRIALS = 300
SCORES = ("accuracy", "balanced_accuracy", "macro_f1", "auc", "calibration_error")
BY_CLASS = ("sensitivity", "specificity", "ppv", "npv", "auc")


def cohort(rng, images, per_patient, skill):
    """A patient's images have one class, and share most of the model's error."""
    sizes = 1 + rng.poisson(per_patient - 1, images)
    patients = np.repeat(np.arange(images), sizes)[:images]
    labels = rng.choice(3, images, p=[0.5, 0.3, 0.2])[patients]
    errors = 0.9 * rng.normal(size=(images, 3))[patients] + 0.44 * rng.normal(size=(images, 3))
    odds = np.exp(2 * (skill * np.eye(3)[labels] + errors))
    return Scored(odds / odds.sum(1, keepdims=True), odds.argmax(1), labels, patients)


def covers(interval, truth):
    return interval[0] <= truth <= interval[1]


@pytest.mark.parametrize("skill", [1, 3])
@pytest.mark.parametrize(("images", "per_patient"), [(20, 1), (20, 4), (200, 1), (200, 10)])
def test_every_score_is_covered(images, per_patient, skill):
    rng = np.random.default_rng(0)
    truth = scoring.scores(cohort(rng, 100_000, 1, skill).details(), "abc")
    covered = {name: [] for name in (*SCORES, *(f"rare {name}" for name in BY_CLASS))}
    for _ in range(TRIALS):
        found = scoring.scores(cohort(rng, images, per_patient, skill).details(), "abc")
        pairs = [(name, name, found, truth) for name in SCORES]
        pairs += [(f"rare {n}", n, found.by_class[2], truth.by_class[2]) for n in BY_CLASS]
        for key, name, one, true in pairs:
            if interval := getattr(one, f"{name}_interval"):
                covered[key].append(covers(interval, getattr(true, name)))
    assert {name: np.mean(hits) for name, hits in covered.items() if np.mean(hits) < 0.9} == {}


@pytest.mark.parametrize(("right", "images"), [(18, 19), (0, 20), (20, 20), (310, 700)])
def test_independent_images_get_the_exact_interval(right, images):
    found = intervals.proportion(intervals.moments(np.arange(images) < right, np.arange(images)))
    assert found.interval == pytest.approx(tuple(binomtest(right, images).proportion_ci()))


def test_images_that_only_repeat_their_patient_narrow_nothing():
    right, patients = np.arange(20) < 15, np.arange(20)
    once, often = (
        intervals.proportion(intervals.moments(right.repeat(n), patients.repeat(n))) for n in (1, 9)
    )
    assert often == pytest.approx(once)


def gain(first, second, patients):
    outcomes = first & ~second, second & ~first
    return intervals.paired_difference(*(intervals.moments(one, patients) for one in outcomes))


@pytest.mark.parametrize("lead", [0, 0.5])
@pytest.mark.parametrize(("images", "per_patient"), [(20, 1), (200, 1), (200, 10)])
def test_a_paired_gain_is_covered(images, per_patient, lead):
    rng, patients, covered = np.random.default_rng(0), np.arange(images) // per_patient, []
    for _ in range(TRIALS):
        shared, one, other = rng.normal(size=(3, images))[:, patients]
        found = gain(0.8 * shared + 0.6 * one < 1 + lead, 0.8 * shared + 0.6 * other < 1, patients)
        covered.append(covers(found.interval, ndtr(1 + lead) - ndtr(1)))
    assert np.mean(covered) >= 0.9


@pytest.mark.parametrize(
    ("first", "second", "images", "finding"),
    [(18, 16, 19, "cannot tell"), (180, 160, 190, "better"), (160, 180, 190, "worse")],
)
def test_a_gain_of_two_images_is_not_claimed(first, second, images, finding):
    order = np.arange(images)
    found = gain(order < first, order < second, order)
    assert verdict(found.value, found.interval).startswith(finding)


@pytest.mark.parametrize(("images", "noise"), [(20, 1.6), (20, 10), (300, 5), (300, 30)])
@pytest.mark.parametrize("truth", [0.5, 0.9, 0.99])
def test_an_accuracy_under_noise_is_covered(images, noise, truth):
    rng = np.random.default_rng(0)
    right = rng.binomial(images, truth, TRIALS)
    counts = np.stack([images - right, right], 1) + rng.normal(0, noise, (TRIALS, 2))
    assert np.mean([covers(noisy.proportion(one, noise).interval, truth) for one in counts]) >= 0.9
