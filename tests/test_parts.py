"""The arithmetic of the parts that methods are built from."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import binomtest
from torch.nn import functional as F

from twopfl_flwr import statistics
from twopfl_flwr.methods.parts import alignment, back_off, logit_adjustment, thresholds
from twopfl_flwr.methods.parts.averaging import weighted_mean
from twopfl_flwr.methods.parts.propagation import propagate
from twopfl_flwr.methods.parts.pseudo_labels import accept


@given(
    st.lists(
        st.tuples(st.floats(-9, 9, width=32), st.integers(1, 999), st.sampled_from("abc")),
        min_size=1,
    )
)
def test_groups_weigh_the_same_and_their_members_by_weight(updates):
    means = []
    for group in {update[2] for update in updates}:
        values, weights = zip(
            *[update[:2] for update in updates if update[2] == group], strict=True
        )
        means.append(np.average(values, weights=weights))
    found = weighted_mean((np.float32([value]), *rest) for value, *rest in updates)
    assert found[0] == pytest.approx(np.mean(means), abs=1e-5)


def test_an_average_of_nothing_is_nothing():
    assert weighted_mean([]) is None


def test_a_pseudo_label_must_reach_the_phi_of_its_class():
    probabilities = torch.tensor([[0.75, 0.25], [0.25, 0.75], [0.0, 1.0], [0.6, 0.4]])
    assert accept(probabilities, [0.75, 0.9]).tolist() == [0, -1, 1, -1]
    assert np.argwhere(thresholds.histogram(probabilities)).tolist() == [
        [0, 12],
        [0, 15],
        [1, 15],
        [1, 19],
    ]


@given(arrays(float, (3, thresholds.BINS), elements=st.integers(0, 99)))
def test_phi_stays_in_range_and_rejects_no_more_than_the_errors_expected(histogram):
    assert all(0.5 <= phi <= 0.9 for phi in thresholds.tune(histogram, 0.5, 0.9))
    confidence = (np.arange(thresholds.BINS) + 0.5) / thresholds.BINS
    for counts, phi in zip(histogram, thresholds.tune(histogram, 0, 1), strict=True):
        assert counts[confidence < phi].sum() <= counts @ (1 - confidence)


def test_phi_follows_the_confidence_of_each_class():
    histogram = np.zeros((3, thresholds.BINS))
    histogram[0, 8:12] = histogram[1, 14:18] = 100
    assert thresholds.tune(histogram, 0.3, 0.9) == [0.45, 0.7, 0.3]


@given(st.integers(0, 60), st.integers(0, 60), st.integers(0, 500), st.integers(1, 20))
def test_harm_is_never_claimed_where_the_plain_sign_test_sees_none(lost, gained, same, tests):
    if back_off.shows_harm(np.array([lost, gained, same]), tests):
        assert binomtest(lost, lost + gained, alternative="greater").pvalue < 0.05 / tests


@pytest.mark.parametrize("images", [12, 100, 2000])
def test_a_model_that_only_wavers_is_seldom_blamed_and_one_that_collapses_is(images):
    rng = np.random.default_rng(0)

    def is_blamed(accuracy):
        before, *later = rng.random((8, images)) < np.array([[0.95], *[[accuracy]] * 7])
        return any(back_off.shows_harm(back_off.changes(before, now), 7) for now in later)

    assert np.mean([is_blamed(0.95) for _ in range(200)]) < 0.05
    assert np.mean([is_blamed(0.1) for _ in range(200)]) > 0.9


def test_the_prior_and_the_neighbours_each_mend_noisy_labels():
    rng = torch.Generator().manual_seed(0)
    truth = (torch.arange(1000) % 10 == 0).long()
    probabilities = (2 * F.one_hot(truth, 3) + 1.4 * torch.randn(1000, 3, generator=rng)).softmax(1)
    features = 9 * F.one_hot(truth, 8) + torch.randn(1000, 8, generator=rng)

    def accuracy(guesses):
        return (guesses.argmax(1) == truth).float().mean()

    totals = torch.tensor(alignment.estimate_totals(probabilities)).float()
    assert accuracy(alignment.align(probabilities, totals)) > accuracy(probabilities) + 0.1
    assert accuracy(propagate(probabilities, features, 10)) > accuracy(probabilities) + 0.1


def test_alignment_moves_doubtful_labels_and_not_confident_ones():
    totals = torch.tensor([500.0, 500.0])
    for margin, expected in ((1, range(450, 600)), (60, range(750, 801))):
        logits = torch.linspace(-0.2, 0.8, 1000) * margin
        probabilities = torch.stack([logits, -logits], 1).softmax(1)
        assert (alignment.align(probabilities, totals).argmax(1) == 0).sum() in expected


def test_a_scattered_class_is_not_outvoted_by_a_crowd():
    generator = torch.Generator().manual_seed(0)
    crowd = torch.randn(500, 16, generator=generator) * 0.05 + torch.eye(16)[:2].repeat(250, 1)
    features = torch.cat([crowd, torch.eye(16)[0] + 0.8 * torch.eye(16)[2:7]])
    probabilities = torch.tensor([[0.9, 0.1]] * 500 + [[0.2, 0.8]] * 5)
    smoothed = propagate(probabilities, features, 10)
    assert smoothed.argmax(1).tolist() == [0] * 500 + [1] * 5


def test_known_shares_are_reached_by_rescaling_each_clients_totals():
    table = np.array([[90.0, 10], [200, 100]])
    for _ in range(5):
        factors = alignment.factors(table.sum(0), table.sum(0), [1, 3])
        table = np.array([alignment.rescale(totals, factors) for totals in table])
    assert table.sum(0) == pytest.approx([100, 300], abs=3)
    assert table.sum(1) == pytest.approx([100, 300])
    assert table[0, 0] / 100 > table[1, 0] / 300


def test_the_server_undoes_a_drift_that_all_clients_share():
    totals = np.array([900.0, 100])
    factors = alignment.factors(totals, np.array([640.0, 360]), None)
    assert alignment.rescale(totals, factors) == pytest.approx([571, 429], abs=2)


@pytest.mark.parametrize(
    ("lean", "confidence", "expected"),
    [(0, 0, (850, 1000)), (2, 0, (500, 520)), (0, 6, (500, 520))],
)
def test_own_labels_move_the_totals_if_they_are_a_sample_and_the_model_is_unsure(
    lean, confidence, expected
):
    rng = torch.Generator().manual_seed(0)
    labelled, unlabelled = (
        torch.randn(n, 2, generator=rng) / 2 + confidence * torch.eye(2).repeat(n // 2, 1)
        for n in (50, 1000)
    )
    totals, labels = np.array([500.0, 500]), np.zeros(50, int)
    trust = alignment.representativeness(labelled + torch.tensor([lean, 0]), unlabelled)
    moved = alignment.toward_labels(totals, labels, trust, unlabelled)
    assert expected[0] <= moved[0] <= expected[1]
    assert moved.sum() == pytest.approx(1000)


def mass_of(counts, everyone, bias, rng):
    """An image is its own class number, which a noisy model with this `bias` recognises."""

    def infer(images):
        right = np.eye(3)[images]
        return torch.tensor(2 * right + bias + rng.normal(0, 0.5, right.shape)), None

    labels, network = np.repeat(np.arange(3), counts), SimpleNamespace(infer=infer)
    client = SimpleNamespace(labels=labels, images=labels, network=network, generator=lambda _: rng)
    mass = logit_adjustment.measure_mass(client, everyone)
    return statistics.checked({"m": mass}, {"m": logit_adjustment.declare_mass(counts)})["m"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sites", [[[5000, 0, 9], [40, 400, 900]], [[3, 2, 2]] * 300])
def test_a_lost_class_is_won_back_however_the_labels_are_spread(sites, seed):
    rng, fault, bias = np.random.default_rng(seed), np.array([1.0, -3, 0]), [0, 0, 0]
    everyone = np.sum(sites, 0).tolist()
    for _ in range(10):
        mass = sum(mass_of(counts, everyone, fault + bias, rng) for counts in sites)
        bias = logit_adjustment.next_bias(bias, mass, everyone)
    assert mass[0] == pytest.approx([100] * 3, abs=25)
    assert np.ptp(fault + bias) < 0.6


def test_the_bias_rests_while_most_labels_of_a_class_are_absent():
    mass = np.array([[100, 10, 0], [60, 40, 10]])
    assert logit_adjustment.next_bias(None, mass, [50, 50, 0]) is None
    mass[0, 1] = 90
    first, second, without_labels = logit_adjustment.next_bias(None, mass, [50, 50, 0])
    assert second > first > without_labels == 0


@pytest.mark.parametrize(
    ("own", "everyone"), [([2, 1, 1], [2, 1, 1]), ([9, 9, 1], [5000, 5000, 1])]
)
def test_no_mass_comes_close_to_a_single_image(own, everyone):
    assert not mass_of(own, everyone, 0, np.random.default_rng(0)).any()
