"""A site's sums under differential privacy, before noise. No image's part depends on another."""

import numpy as np

from twopfl_flwr.data import repeats
from twopfl_flwr.data.images import UNLABELLED, Dataset, Integers, Labelled
from twopfl_flwr.evaluation import scoring
from twopfl_flwr.learning.network import Network
from twopfl_flwr.learning.pretrained import to_unit_length
from twopfl_flwr.privacy.releases import clipped_sum
from twopfl_flwr.statistics import Declared, Floats, Statistics


def split(data: Dataset, share: float) -> tuple[Labelled, list[Labelled]]:
    """The images to train on, and those to score. Each patient's own id decides where they go."""
    if data.test is not None:
        return data.train, data.scored
    train, ids = data.train, repeats.patient_ids([data.train])
    aside = ids // 2 % 10_000 < share * 10_000
    scored = train.before_requests()[np.flatnonzero(aside)].only_labelled()
    return train[np.flatnonzero(~aside)], [scored, *data.scored]


def measure(asked: Declared, data: Dataset, share: float, network: Network) -> Statistics:
    """The images of `data` are features."""
    train, scored = split(data, share)
    patients, classes = repeats.patient_ids([train]), len(data.classes)
    known = np.flatnonzero(train.labels != UNLABELLED)
    found: Statistics = {}

    def total(name: str, rows: Floats, owners: Integers) -> None:
        found[name] = clipped_sum(name, np.ones((len(rows), 1)), rows, owners)

    if asked.keys() & {"labels", "unlabelled"}:
        kinds = np.eye(classes + 1)[train.labels]
        total("labels", kinds[:, :-1], patients)
        total("unlabelled", kinds[:, -1:], patients)
    if "sum" in asked:
        total("sum", to_unit_length(train.images.pixels()[:, 0, 0]), patients)
    if "gradient" in asked:
        found["gradient"] = _gradient(train[known], patients[known], network)
    if asked.keys() & {"outcomes", "hits"}:
        owners, labels = repeats.patient_ids(scored), np.concatenate([p.labels for p in scored])
        right = scoring.Scored.of(network, scored).right.astype(int)
        total("outcomes", np.eye(2)[right], owners)
        found["hits"] = clipped_sum("hits", np.eye(classes)[labels], np.eye(2)[right], owners)
    return {name: found[name].reshape(one.shape) for name, one in asked.items()}


def _gradient(data: Labelled, patients: Integers, network: Network) -> Floats:
    """Of the cross-entropy, for the head's weights."""
    if not len(data):
        return np.zeros((network.spec.classes, network.spec.features or 0))
    logits, features = (part.double().cpu() for part in network.infer(data.images))
    errors = logits.softmax(1).numpy() - np.eye(logits.shape[1])[data.labels]
    return clipped_sum("gradient", errors, features.numpy(), patients)
