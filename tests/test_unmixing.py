"""The shift of the logits, from the sites' contests."""

import numpy as np
import pytest
import torch
from scipy.optimize import check_grad
from twopfl_flwr.learning.labelling import contests
from twopfl_flwr.strategy.unmixing import _Mixture, unmix, witnesses
from twopfl_flwr.strategy.vetting import Unsound, vet

from twopfl_flwr.config.compose import compose
from twopfl_flwr.messages import LARGEST_LEAD, Profile, Report, Task

FAULT = np.array([-2.0, 0, 0.5, 0])  # The model all but overlooks the first class.
LABELS = [10] * 4


def federation(seed, shares=(1, 1, 1, 1), alpha=0.5, fault=FAULT, looks=0.0):
    """With no fault, the logits are the true log odds under equal class shares."""
    rng, sites = np.random.default_rng(seed), []
    homes = rng.dirichlet([alpha] * 8, 4).T
    for counts in np.rint(homes * shares * 5000).astype(int):
        labels = np.repeat(np.arange(4), counts)
        logits = 2.5 * rng.normal(2.5 * np.eye(4)[labels]) + fault + rng.normal(0, looks, 4)
        sites.append(contests(torch.tensor(logits), LARGEST_LEAD))
    return sites


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shares", [(1, 1, 1, 1), (0.3, 2, 1, 0.7)])
def test_the_shift_mends_the_logits_whatever_the_class_shares(seed, shares):
    shift = unmix(None, federation(seed, shares), 8, LABELS)
    assert np.ptp(FAULT + shift - np.log(shares)) < 0.6


def test_a_rare_class_is_not_lowered_for_being_rare():
    sites = federation(0, (0.1, 1, 1, 1), fault=0)
    shift, unlabelled = unmix(None, sites, 8, LABELS), unmix(None, sites, 8, [0, 10, 10, 10])
    assert shift[0] == pytest.approx(np.mean(shift[1:]))
    assert unlabelled[0] < np.mean(unlabelled[1:]) - 1


def test_a_model_that_holds_the_shift_keeps_it():
    shift = unmix(None, federation(0), 8, LABELS)
    assert unmix(shift, federation(0, fault=FAULT + shift), 8, LABELS) == pytest.approx(
        shift, abs=0.15
    )


def test_the_shift_stays_while_many_sites_are_missing():
    shift = [1.0, 0, 0, 0]
    assert (
        unmix(shift, federation(0)[:5], 8, LABELS)
        == shift
        != unmix(shift, federation(0)[:6], 8, LABELS)
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("alpha", "looks"), [(1e6, 0), (1e6, 0.3), (0.5, 1.5)])
def test_sites_with_one_mix_or_with_other_looks_cause_next_to_no_shift(seed, alpha, looks):
    assert np.ptp(unmix(None, federation(seed, alpha=alpha, looks=looks), 8, LABELS) or 0) < 0.3


def test_the_gradient_is_that_of_the_loss():
    mixture = _Mixture(federation(0), FAULT)
    point = np.random.default_rng(0).normal(mixture.start(), 0.3)
    assert check_grad(lambda x: mixture.loss(x)[0], lambda x: mixture.loss(x)[1], point) < 1e-5


def profile(name, unlabelled):
    fields = {"held_out": 0, "scored_on": 0, "validated_on": 0, "channels": 1}
    return Profile(name=name, labels_by_class=[0] * 3, unlabelled=unlabelled, **fields)


def test_only_enough_large_sites_with_enough_classes_are_asked():
    large, small = [profile(name, 100) for name in "abcde"], profile("f", 99)
    assert witnesses([*large, small], 3) == set("abcde")
    assert not witnesses([*large[1:], small], 3)
    assert not witnesses(large, 2)
    assert not witnesses(large, 1000)


@pytest.mark.parametrize("rows", [[], [(0, 3, 1, 100)], [(0, 1, 9, 100)], [(0, 1, 1, 101)]])
def test_impossible_contests_are_dropped(rows):
    task = Task(settings=compose([]), round=3, labels_by_class=[1] * 3, contests=True)
    vet(Report(contests=[(0, 2, 8, 100)], seconds={}).pack(), task, profile("a", 100), None)
    with pytest.raises(Unsound):
        vet(Report(contests=rows, seconds={}).pack(), task, profile("a", 100), None)
