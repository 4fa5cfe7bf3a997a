"""Partitions a training set among simulated clients, as a protocol prescribes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from twopfl_flwr.config.schema import Protocol
from twopfl_flwr.data.images import UNLABELLED, Integers, Labelled, rank_in_class
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.seeding import generator


@dataclass(frozen=True)
class Share:
    """One client's positions in the training set."""

    labelled: Integers
    unlabelled: Integers


def type_counts(mix: tuple[float, float, float], clients: int) -> tuple[int, int, int]:
    """Scale the mix to `clients`. Types I, III and II, in that order, keep at least one each."""
    quota = np.array(mix) / sum(mix) * clients
    counts = np.zeros(3, np.int64)
    priority = (0, 2, 1) if mix[0] else (1, 2)  # A federation needs labels before all else.
    counts[[kind for kind in priority if mix[kind]][:clients]] = 1
    for _ in range(clients - counts.sum()):
        counts[np.argmax(quota - counts)] += 1
    first, second, third = counts.tolist()
    return first, second, third


def partition_groups(data: Labelled, protocol: Protocol, seed: int) -> list[Share]:
    """Partition whole groups, so that a patient's images are all at one client."""
    if data.groups is None and data.keys is None:
        return partition(data.labels, protocol, seed)
    members, labels = data.grouping()
    if protocol.labels and protocol.labels > 1:
        protocol = protocol.but(labels=max(2, round(protocol.labels * len(labels) / len(data))))
    order = np.argsort(members, kind="stable")
    images = np.split(order, np.cumsum(np.bincount(members))[:-1])
    shares = []
    for share in partition(labels, protocol, seed):
        shown, hidden = (
            np.concatenate([order[:0], *(images[group] for group in groups)])
            for groups in (share.labelled, share.unlabelled)
        )
        known = data.labels[shown] != UNLABELLED
        shares.append(Share(shown[known], np.concatenate([shown[~known], hidden])))
    return shares


def deal_alike(labels: Integers, counts: Integers) -> list[Integers]:
    """Split each class of a test set among clients, in proportion to their `counts` of it."""
    owners = np.full(len(labels), len(counts))
    ranks = rank_in_class(labels)
    for label in np.intersect1d(labels, np.flatnonzero(counts.sum(0))):
        members = np.flatnonzero(labels == label)
        ends = np.cumsum(counts[:, label]) / counts[:, label].sum()
        owners[members] = np.searchsorted(ends, (ranks[members] + 0.5) / len(members))
    return _split_by_owner(np.arange(len(labels)), owners, len(counts) + 1)[:-1]


def partition(labels: Integers, protocol: Protocol, seed: int) -> list[Share]:
    """Give every image to exactly one client, and every client at least one image.

    If some images have no label to begin with, the labelled ones form the label pool.
    """
    if protocol.clients > len(labels):
        raise TwopflError(
            f"{len(labels)} training images, or patients, cannot go round {protocol.clients} "
            "clients. Lower protocol.clients."
        )
    rng = generator(seed, "partition")
    shuffled = rng.permutation(len(labels))
    first, second, third = type_counts(protocol.mix, protocol.clients)

    def deal(positions: Integers, parts: int) -> list[Integers]:
        owners = _dirichlet_owners(labels[positions], parts, protocol.alpha, rng)
        return _split_by_owner(positions, owners, parts)

    shuffled = shuffled[np.argsort(labels[shuffled] == UNLABELLED, kind="stable")]
    given = int((labels != UNLABELLED).sum())
    if protocol.labels is None and given == len(labels):
        known = [1.0] * first + [protocol.partial] * second + [0.0] * third
        return [
            Share(*np.split(part, [max(1, round(share * len(part))) if share else 0]))
            for part, share in zip(deal(shuffled, protocol.clients), known, strict=True)
        ]

    wanted = protocol.labels
    pool = given if wanted is None else round(wanted * (len(labels) if wanted <= 1 else 1))
    if given < min(pool, len(labels)):
        raise TwopflError(
            f"protocol.labels asks for {pool} labels, but the training set has {given}. "
            "Lower it, or set protocol.labels=null to use them all."
        )
    # With fewer labels than labelled clients, those left without become Type III.
    labelled = min(pool, first + second)
    first = min(first, labelled)
    if wanted is None:
        # With too few unlabelled images for each client to get one, more clients are Type I.
        first = max(first, protocol.clients - (len(labels) - pool))
        labelled = max(labelled, first)
    others = protocol.clients - first
    _check_pool(pool, len(labels), others)
    nothing = shuffled[:0]
    return [
        Share(*parts)
        for parts in zip(
            deal(shuffled[:pool], labelled) + [nothing] * (protocol.clients - labelled),
            [nothing] * first + (deal(shuffled[pool:], others) if others else []),
            strict=True,
        )
    ]


def _split_by_owner(positions: Integers, owners: Integers, parts: int) -> list[Integers]:
    ends = np.cumsum(np.bincount(owners, minlength=parts))
    return np.split(positions[np.argsort(owners, kind="stable")], ends[:-1])


def _check_pool(pool: int, images: int, unlabelled_clients: int) -> None:
    if pool == 0:
        raise TwopflError(f"protocol.labels leaves none of the {images} images a label. Raise it.")
    if images - pool < unlabelled_clients:
        raise TwopflError(
            f"protocol.labels asks for {pool} labels, but {images} training images allow at most "
            f"{images - unlabelled_clients}. Lower it, or use method=ideal for every label."
        )
    if pool < images and not unlabelled_clients:
        raise TwopflError(
            "Every client is Type I, so none can hold the images outside the label pool. "
            "Add Type II or III to protocol.mix, or set protocol.labels=null."
        )


def _dirichlet_owners(
    labels: Integers, parts: int, alpha: float, rng: np.random.Generator
) -> NDArray[np.int64]:
    owners = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        shares = rng.dirichlet(np.full(parts, alpha))
        owners[members] = rng.choice(parts, len(members), p=shares)
    sizes = np.bincount(owners, minlength=parts)
    for empty in np.flatnonzero(sizes == 0):
        largest = sizes.argmax()
        owners[np.argmax(owners == largest)] = empty
        sizes[largest] -= 1
    return owners
