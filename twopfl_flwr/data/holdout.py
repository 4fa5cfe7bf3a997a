"""The labels that a client keeps out of training."""

from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from twopfl_flwr.data.images import UNLABELLED, Dataset, Integers, Labelled, rank_in_class
from twopfl_flwr.errors import TwopflError

_MAX_HELD_OUT = 250
NO_PATIENTS = (
    "If patient IDs are placeholders, write dicom_patient_id = false or patient_column = '' in "
    "twopfl.toml."
)


def held_out(train: Labelled, share: float) -> tuple[Integers, int]:
    """The positions to hold out: whole groups, stratified by class, never a class's only group.

    Also returns how many more were chosen but dropped, as another site trains on their copies.
    """
    first = train.before_requests()
    positions = np.flatnonzero(first.labels != UNLABELLED)
    labels, (members, group_labels) = first.labels[positions], first[positions].grouping()
    # One group of each class stays in training: the last if ordered by content, else the first.
    order = np.arange(len(labels)) if train.keys is None else np.argsort(-members)
    spare = np.setdiff1d(members, members[order][rank_in_class(labels[order]) == 0])
    by_class = spare[np.argsort(group_labels[spare], kind="stable")]
    wanted = min(share * len(labels), _MAX_HELD_OUT) * len(group_labels) / max(len(labels), 1)
    count = min(round(wanted), len(spare))
    chosen = by_class[(2 * np.arange(count) + 1) * len(spare) // (2 * max(count, 1))]
    if train.keys is not None and count:
        # Keep each class's count but take its first groups, which change least as data is added.
        classes = group_labels[by_class]
        quota = np.bincount(group_labels[chosen], minlength=classes[-1] + 1)
        chosen = by_class[rank_in_class(classes) < quota[classes]]
    picked = positions[np.isin(members, chosen)]
    new = picked if train.repeated is None else picked[~train.repeated[picked]]
    return new, len(picked) - len(new)


class Reserved(NamedTuple):
    """Positions among a site's training images."""

    scored: Integers  # For the final score, at a site without a test split. Never trained on.
    held_out: Integers  # For decisions during the run. The last stage trains on them.
    repeats: int  # Left out of `scored`, as another site trains on their copies.


_reserved: WeakKeyDictionary[Dataset, dict[float, Reserved]] = WeakKeyDictionary()


def reserve(data: Dataset, share: float) -> Reserved:
    """The two share no patient, so that the final score owes nothing to a decision."""
    known = _reserved.setdefault(data, {})  # Every round asks again.
    if share not in known:
        known[share] = _reserve(data, share)
    return known[share]


def _reserve(data: Dataset, share: float) -> Reserved:
    first, repeats = held_out(data.train, share)
    if data.test is not None:
        return Reserved(first[:0], first, 0)
    rest = outside(data.train, first)
    return Reserved(first, rest[held_out(data.train[rest], share)[0]], repeats)


def outside(train: Labelled, positions: Integers) -> Integers:
    """The positions of all images but these, their copies and their patients' others."""
    groups = np.arange(len(train)) if train.groups is None else train.groups
    return np.flatnonzero(~np.isin(groups, groups[positions]))


def evaluation_split(data: Dataset, share: float) -> list[Labelled]:
    """What a site is scored on."""
    return [data.train[reserve(data, share).scored], *data.scored]


def check_scorable(server: Dataset, evaluation_sizes: Iterable[int]) -> None:
    if server.test is None and not any(evaluation_sizes):
        raise TwopflError(
            "Nothing can score the model: there is no test set, and no site holds out a label. "
            f"Set dataset.test, raise recipe.hold_out, or label more images. {NO_PATIENTS}"
        )
