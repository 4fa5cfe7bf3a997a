"""Tells, without labels, whether a site's images are like the federation's labelled ones.

A site is unlike them if no mix of their classes comes near its mean image, so a site that differs
only in its class mix is not. It is foreign if it holds another kind of picture altogether.
"""

import numpy as np
import torch
from torch.nn import functional as F

from twopfl_flwr.adaptation.class_mix import ClassMix
from twopfl_flwr.config.schema import Model
from twopfl_flwr.data.images import Images, Integers
from twopfl_flwr.learning.network import to_tensor
from twopfl_flwr.learning.pretrained import last_class_token
from twopfl_flwr.statistics import Floats, Statistics

ALIKE, UNLIKE, FOREIGN = range(3)
_FEWEST = 10
_BEYOND_CHANCE = 4
# Squared distances from the nearest mix, as shares of the variance within a class.
_UNLIKE, _FOREIGN, _FOREIGN_THUMBNAILS = 0.1, 0.25, 1
_CLASS_VARIANCE = 3.5  # Times what as many random directions would hold.
_THUMBNAIL, _EDGES, _LARGEST_SIDE = 6, 4, 56
# A site's predictions have collapsed if all but one class get this share of what they get among
# the labels.
_COLLAPSE, _FEWEST_TO_COLLAPSE = 0.25, 20


def width(model: Model, features: int | None) -> int:
    """Of a descriptor. `features` is that of the pretrained model's pooled features."""
    if model.name == "pretrained" and features:
        return len(range(features)[last_class_token(features)])
    return _THUMBNAIL**2 + 2 * _EDGES**2


def descriptors(model: Model, images: Images) -> Floats:
    """The backbone's class token or, of pixels, a thumbnail and a coarse map of its edges."""
    if not len(images):
        return np.empty((0, width(model, images.shape[2])))
    if model.name == "pretrained":
        columns = last_class_token(images.shape[2])
        return np.concatenate([chunk[:, 0, 0, columns] for chunk in images.chunks()], dtype=float)
    rows, cpu = [], torch.device("cpu")
    side = int(np.clip(min(images.shape[:2]), 2, _LARGEST_SIDE))
    for chunk in images.chunks():
        grey = F.adaptive_avg_pool2d(to_tensor(Images.of(chunk), cpu).mean(1, keepdim=True), side)
        maps = [F.adaptive_avg_pool2d(grey.diff(dim=axis).abs(), _EDGES) for axis in (2, 3)]
        maps.append(F.adaptive_avg_pool2d(grey, _THUMBNAIL))
        rows.append(torch.cat([one.flatten(1) for one in maps], 1))
    return torch.cat(rows).double().numpy()


def judge(model: Model, own: Floats, labelled: Statistics) -> int:
    """`own` are a site's descriptors, and `labelled` the total of the sites' `class_sums`."""
    variances = labelled["squares_within_classes"] / labelled["degrees_of_freedom"].clip(1)
    if len(own) < _FEWEST or not variances.any():
        return ALIKE
    scale = 1 / np.sqrt(variances + 0.1 * variances.mean())
    mix = ClassMix(labelled, scale)
    distance, chance = mix.unexplained(own.mean(0), len(own))
    if distance <= _BEYOND_CHANCE * chance or (gap := (distance - chance) / mix.variance) < _UNLIKE:
        return ALIKE
    if model.name != "pretrained":
        return FOREIGN if gap > _FOREIGN_THUMBNAILS else UNLIKE
    # A sketch is as far from a photo as an X-ray is, but sketches still vary as the classes do.
    _, _, directions = np.linalg.svd((mix.means - mix.means.mean(0)) * scale, full_matrices=False)
    along = ((own * scale) @ directions[:-1].T).var(0).sum()
    at_random = (own * scale).var(0).mean() * len(directions[:-1])
    return FOREIGN if gap > _FOREIGN and along <= _CLASS_VARIANCE * at_random else UNLIKE


def collapse(predicted: Integers, own_labels: Integers, labels_by_class: list[int]) -> Floats:
    """Zeros, but for the per cent of images that one class gets, if that is far too many."""
    found, classes = np.zeros(len(labels_by_class)), len(labels_by_class)
    if len(predicted) < _FEWEST_TO_COLLAPSE:
        return found
    shares = np.bincount(predicted, minlength=classes) / len(predicted)
    top = shares.argmax()
    # Where a site's own labels are as lopsided, it is just its case mix.
    own = np.mean(own_labels == top) if len(own_labels) >= _FEWEST else 0
    expected = max(own, labels_by_class[top] / max(sum(labels_by_class), 1))
    found[top] = round(100 * shares[top]) * (1 - shares[top] < _COLLAPSE * (1 - expected))
    return found
