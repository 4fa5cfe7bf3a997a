"""Prevents leakage: copies of an image, and a patient's images, stay on one side of a split."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from twopfl_flwr.data.images import UNLABELLED, Dataset, Integers, Labelled, split_every
from twopfl_flwr.names import as_number


def prepared(data: Dataset, format_1: bool) -> Dataset:
    """Add groups and a fingerprint, and drop test and validation images that repeat training.

    A run begun in format 1 keeps its old splits, or it would be scored on its training images.
    """
    splits = {}
    for name, part in data.splits.items():
        patients = np.empty((len(part), 0), np.int64) if part.links is None else part.links[:, 1:]
        splits[name] = replace(part, links=np.column_stack([part.images.digests(), patients]))
    scale = data.own_scale and data.own_scale.own
    fingerprint = as_number(json.dumps([data.classes, scale, *map(_fingerprint, splits.items())]))
    train = splits["train"]
    if sample := splits.get("sample"):
        # Its patients' unlabelled images leave training, or it would be dropped as a repeat.
        related = _among(_links(train), _links(sample))
        train = train[np.flatnonzero((train.labels != UNLABELLED) | ~related)]
    splits["train"] = replace(train, keys=None if format_1 else train.keys)
    for name, part in splits.items():
        splits[name] = replace(part, groups=_groups(_links(part)[:, int(format_1) :]))
    return without_repeats(replace(data.with_splits(splits), fingerprint=fingerprint))


def joint_fingerprint(server: Dataset, sites: Mapping[str, int | None]) -> str:
    return f"{as_number(json.dumps([server.fingerprint, sorted(sites.items())])):016x}"


def without_repeats(data: Dataset, elsewhere: Integers | None = None) -> Dataset:
    """Drop test and validation images that share a link with a training image.

    `elsewhere` holds the links of other sites' training images.
    """
    seen = _links(data.train).ravel()
    if elsewhere is not None:
        seen = np.append(seen, elsewhere)
        repeated = _among(_links(data.train), elsewhere)
        data = replace(data, train=replace(data.train, repeated=repeated))
    splits, repeats = data.splits, data.repeats
    for name in splits.keys() - {"train"}:
        part = splits.pop(name)
        new = ~_among(_links(part), seen)
        if part.repeated is not None:
            new &= ~part.repeated
        repeats += int(np.sum(~new))
        if new.any():
            splits[name] = part[np.flatnonzero(new)]
    return replace(data.with_splits(splits), repeats=repeats)


def across_sites(server: Dataset, sites: Sequence[Dataset]) -> tuple[Dataset, list[Dataset]]:
    own = [np.unique(_links_between_sites(site.train)) for site in sites]
    numbers, holders = np.unique(np.concatenate([[0], *own]), return_counts=True)

    def at_others(site: Dataset, trained: Integers) -> Integers:
        held = np.concatenate(list(map(_links_between_sites, site.splits.values())))
        at = numbers.searchsorted(held).clip(max=len(numbers) - 1)
        return np.asarray(held[(numbers[at] == held) & (holders[at] > np.isin(held, trained))])

    # The server's test set may be drawn from the sites, so there a serial number counts too.
    everything = np.concatenate([_links(site.train).ravel() for site in sites])
    return without_repeats(server, everything), [
        without_repeats(site, at_others(site, trained))
        for site, trained in zip(sites, own, strict=True)
    ]


def patient_ids(parts: Sequence[Labelled]) -> Integers:
    """For each image, a digest that its patient's images and their copies share, and no other."""
    links = [_links(part) for part in parts]
    width = max(part.shape[1] for part in links)
    joined = np.concatenate([np.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in links])
    if (groups := _groups(joined)) is None:
        groups = np.arange(len(joined))
    largest = np.zeros(len(joined), np.int64)
    np.maximum.at(largest, groups, joined[:, 1:].max(1, initial=0))
    return np.asarray(np.where(largest[groups], largest[groups], joined[:, 0]))


def _links_between_sites(part: Labelled) -> Integers:
    """Leaves out serial patient ids (the odd ones), as each site may count from 1."""
    patients = _links(part)[:, 1:]
    return np.append(_links(part)[:, 0], patients[patients % 2 == 0])


def with_validation(data: Dataset) -> Dataset:
    if data.val:
        return data
    train, val = split_every(10, data.train)
    return without_repeats(replace(data, train=train, val=val or None))


def _links(part: Labelled) -> Integers:
    assert part.links is not None
    return part.links


def _among(links: Integers, others: Integers) -> NDArray[np.bool_]:
    return np.asarray((np.isin(links, others) & (links != 0)).any(1))


def _fingerprint(split: tuple[str, Labelled]) -> tuple[str, int]:
    """Uses keys where there are any, since pixels vary with the federation's channels and scale."""
    name, part = split
    content = _links(part)[:, 0] if part.keys is None else part.keys
    columns = [content, part.before_requests().labels, part.labels, _links(part)[:, 1:].sum(1)]
    return name, as_number(np.stack(columns).data)


def _groups(links: Integers) -> Integers | None:
    """Connected components of the links, each numbered by its first image. None if no two link."""
    rows, columns = links.nonzero()
    numbers, firsts, which = np.unique(links[rows, columns], return_index=True, return_inverse=True)
    if len(numbers) == len(rows):
        return None
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(rows)), (rows, rows[firsts][which])), (len(links),) * 2)
    _, components = csgraph.connected_components(graph, directed=False)
    return np.asarray(np.unique(components, return_index=True)[1][components], np.int64)
