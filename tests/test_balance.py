"""The class bias, from the sites' counts to the model."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from twopfl_flwr.client.balance import measure_balance
from twopfl_flwr.strategy.bias import corrected
from twopfl_flwr.strategy.tally import Tally

from twopfl_flwr.client.site import Site
from twopfl_flwr.data.images import Dataset, Images, Labelled


def site(*counts):
    """An image's one pixel is its class."""
    labels = np.repeat(np.arange(len(counts)), counts)
    train = Labelled(Images.of(labels.astype("u1").reshape(-1, 1, 1)), labels)
    return Site("site", Dataset(("a", "b", "c"), train, None, None))


def tally_of(sites, bias, rng):
    def infer(images):
        right = np.eye(3)[images.pixels().ravel()]
        return torch.tensor(2 * right + bias + rng.normal(0, 0.5, right.shape)), None

    labels = sum(np.bincount(one.labels, minlength=3) for one in sites).tolist()
    tally, network = Tally(3), SimpleNamespace(infer=infer)
    for one in sites:
        balance = measure_balance(network, one, np.arange(len(one.labels)), labels, None, rng)
        tally.balance += [balance.due, balance.given]
    return tally


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sites", [[site(5000, 0, 9), site(40, 400, 900)], [site(3, 2, 2)] * 300])
def test_a_lost_class_is_won_back_however_the_labels_are_spread(sites, seed):
    rng, fault, bias = np.random.default_rng(seed), np.array([1.0, -3, 0]), [0, 0, 0]
    for _ in range(10):
        tally = tally_of(sites, fault + bias, rng)
        bias = corrected(bias, tally)
    assert tally.balance[0] == pytest.approx([100] * 3, abs=25)
    assert np.ptp(fault + bias) < 0.6


@pytest.mark.parametrize(
    ("own", "everyone"), [((2, 1, 1), [2, 1, 1]), ((9, 9, 1), [5000, 5000, 1])]
)
def test_no_balance_comes_close_to_a_single_image(own, everyone):
    positions, rng = np.arange(sum(own)), np.random.default_rng(0)
    assert measure_balance(None, site(*own), positions, everyone, None, rng) is None
