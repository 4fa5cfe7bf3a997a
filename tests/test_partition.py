import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from twopfl_flwr.config.compose import compose
from twopfl_flwr.data.holdout import reserve
from twopfl_flwr.data.images import Dataset, Images, Labelled
from twopfl_flwr.data.partition import partition, type_counts
from twopfl_flwr.errors import TwopflError

POSTER = compose([]).protocol
LABELS = np.arange(6000) % 10


def types(shares):
    kinds = ["III" if not len(s.labelled) else "II" if len(s.unlabelled) else "I" for s in shares]
    return tuple(kinds.count(kind) for kind in ("I", "II", "III"))


@given(
    clients=st.integers(2, 60),
    mix=st.tuples(st.integers(0, 4), st.integers(0, 4), st.integers(1, 6)).filter(
        lambda m: any(m[:2])
    ),
    alpha=st.sampled_from([1e-4, 0.1, 1, 1e6]),
    pool=st.none() | st.integers(2, 100),
    images=st.integers(160, 400),
    seed=st.integers(0, 99),
)
def test_every_image_goes_to_exactly_one_client(clients, mix, alpha, pool, images, seed):
    protocol = POSTER.but(clients=clients, mix=mix, alpha=alpha, labels=pool)
    shares = partition(LABELS[:images], protocol, seed)
    held = [np.concatenate([share.labelled, share.unlabelled]) for share in shares]
    assert len(held) == clients
    assert min(map(len, held)) >= 1
    assert sorted(np.concatenate(held)) == list(range(images))
    assert pool in (None, sum(len(share.labelled) for share in shares))


@pytest.mark.parametrize(
    ("protocol", "expected", "labels"),
    [
        ("poster", (2, 3, 5), None),
        ("scarce", (2, 3, 5), 60),
        ("one-labelled", (1, 0, 9), None),
        ("four-labelled", (4, 0, 6), None),
        ("half-percent", (2, 2, 6), 30),
    ],
)
def test_protocols(protocol, expected, labels):
    shares = partition(LABELS, compose([f"protocol={protocol}"]).protocol, 0)
    assert types(shares) == expected
    assert labels in (None, sum(len(share.labelled) for share in shares))


def test_type_two_knows_a_tenth_of_its_labels():
    for share in partition(LABELS, POSTER, 0)[2:5]:
        assert len(share.labelled) == round((len(share.labelled) + len(share.unlabelled)) / 10)


@pytest.mark.parametrize("images", [1400, 50_000])
def test_all_partial_gives_every_client_a_tenth_of_its_labels(images):
    protocol = compose(["protocol=all-partial"]).protocol
    for seed in range(20):
        shares = partition(np.arange(images) % 10, protocol, seed)
        assert len(shares) == 20
        for share in shares:
            held = len(share.labelled) + len(share.unlabelled)
            assert len(share.labelled) == max(1, round(0.1 * held))


def test_all_partial_samples_eight_clients_unless_told_otherwise():
    settings = compose(["protocol=all-partial"])
    assert (settings.participation * settings.protocol.clients, settings.protocol.alpha) == (8, 0.1)
    assert compose(["participation=0.5", "protocol=all-partial"]).participation == 0.5
    assert compose([]).participation == 1


def test_alpha_sets_the_skew():
    def top_class_share(alpha):
        shares = partition(LABELS, POSTER.but(mix=(1, 0, 0), alpha=alpha), 0)
        return np.mean([np.bincount(LABELS[s.labelled]).max() / len(s.labelled) for s in shares])

    assert top_class_share(0.1) > 0.4 > top_class_share(1) > 0.15 > top_class_share(1000)


@pytest.mark.parametrize(
    ("mix", "clients", "expected"),
    [
        ((2, 3, 5), 1, (1, 0, 0)),
        ((2, 3, 5), 2, (1, 0, 1)),
        ((2, 3, 5), 3, (1, 1, 1)),
        ((2, 3, 5), 1000, (200, 300, 500)),
        ((1, 0, 9), 3, (1, 0, 2)),
        ((0, 1, 9), 1, (0, 1, 0)),
    ],
)
def test_the_mix_scales_to_the_clients(mix, clients, expected):
    assert type_counts(mix, clients) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clients": 7000}, "Lower protocol.clients"),
        ({"labels": 1e-6}, "none of the 6000 images"),
        ({"labels": 1}, "at most 5992"),
        ({"labels": 50, "mix": (1, 0, 0)}, "Every client is Type I"),
    ],
)
def test_an_impossible_split_is_explained(changes, message):
    with pytest.raises(TwopflError, match=message):
        partition(LABELS, POSTER.but(**changes), 0)


@given(st.lists(st.integers(0, 4), max_size=60), st.floats(0, 0.5))
def test_holding_out_leaves_every_class_a_label(labels, share):
    labels = np.array(labels, np.int64)
    train = Labelled(Images.of(np.zeros((len(labels), 1, 1), np.uint8)), labels)
    scored, decides, _ = reserve(Dataset(tuple("abcde"), train, None, None), share)
    held_out = np.append(scored, decides)
    assert len(set(held_out)) == len(held_out)
    assert max(len(scored), len(decides)) <= round(share * len(labels))
    assert set(np.delete(labels, held_out)) == set(labels)
