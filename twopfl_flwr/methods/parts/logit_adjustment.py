"""Logit adjustment (Menon et al., 2021): in a client's loss, and post hoc on the server.

When look-alike classes live at different clients, no client's loss says where the boundary between
them lies, and the average may all but lose a class. The true labels of all clients together do say,
so the server moves a class bias until each class's predicted mass on them meets its target mass.
"""

import numpy as np
from torch import Tensor

from twopfl_flwr.data.images import rank_in_class
from twopfl_flwr.methods.client import Client
from twopfl_flwr.statistics import Floats, Statistic

# Added to each class's share before its log is taken. A higher floor makes a client push harder
# against the classes that it lacks, which true labels can afford and pseudo-labels cannot.
_TRUE_FLOOR, _PSEUDO_FLOOR = 0.01, 0.001
_CLASS_MASS = 100  # The target mass of all the federation's labels of one class.
_PRIOR_MASS = 2  # Added to both masses, so that a few images move the bias little.
_SAMPLE = 512
# A sum over fewer images, or ruled by one, would come too close to a single image's value.
_FEWEST, _MOST_FOR_ONE = 5, 0.5
# A class with few labels is memorised, and so looks better served than it is on new images.
# It must win by this margin, over the square root of its labels (after Cao et al., 2019).
_MARGIN = 3
_TEMPERATURE = 0.5  # Below 1, as MixUp leaves a model less sure than it could be.


def offsets(shares: Tensor, labels_by_class: list[int], pseudo_labels: bool) -> Tensor:
    """With these added to its logits, a client need not bend the model toward its class shares."""
    # The floor is lower for a class with few labels, as it has few to push back.
    labels = shares.new_tensor(labels_by_class) + 1
    floor = _PSEUDO_FLOOR if pseudo_labels else _TRUE_FLOOR
    return (shares + floor * labels / labels.mean()).log()


def declare_mass(labels_by_class: list[int]) -> Statistic:
    classes, held = len(labels_by_class), sum(map(bool, labels_by_class))
    limit = 2 * (_CLASS_MASS * held + classes) * (sum(labels_by_class) >= _FEWEST)
    return Statistic(shape=(2, classes), limit=limit, everyone=True)


def measure_mass(client: Client, labels_by_class: list[int]) -> Floats:
    """A client's share of each class's target mass, and the mass that the model predicts."""
    classes, rng = len(labels_by_class), client.generator("balance")
    if len(client.labels) < _FEWEST:
        return np.zeros((2, classes))
    positions = rng.permutation(len(client.labels))
    labels = client.labels[positions]
    counts = np.bincount(labels, minlength=classes)
    each = max(1, _SAMPLE // int(np.count_nonzero(counts)))
    taken = rank_in_class(labels) < each
    target = _CLASS_MASS * counts / np.maximum(labels_by_class, np.maximum(counts, 1))
    weights = (target / counts.clip(1, each))[labels[taken]]
    if weights.max() > _MOST_FOR_ONE * weights.sum():
        return np.zeros((2, classes))
    logits, _ = client.network.infer(client.images[positions[taken]])
    margins = _MARGIN * logits.new_tensor(labels_by_class).add(1).rsqrt()
    predicted = weights @ ((logits - margins) / _TEMPERATURE).softmax(1).nan_to_num().cpu().numpy()
    # Rounding at random keeps the sum over many small sites true.
    return np.asarray(np.floor(np.array([target, predicted]) + rng.random(classes)))


def next_bias(
    bias: list[float] | None, mass: Floats, labels_by_class: list[int]
) -> list[float] | None:
    """One step toward the target. The next round measures again."""
    (target, predicted), has_labels = mass, np.array(labels_by_class) > 0
    # Without a third of its labels, a class would seem to be predicted far too often.
    if (3 * target < _CLASS_MASS)[has_labels].any():
        return bias
    step = np.log((target + _PRIOR_MASS) / (predicted + _PRIOR_MASS)).clip(-1, 1)
    moved: list[float] = np.add(bias or 0, step * has_labels).tolist()
    return moved
