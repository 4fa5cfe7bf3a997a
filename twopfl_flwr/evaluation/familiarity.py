"""Marks images that are unlike those which the model was trained on.

An image is unfamiliar if its features, scaled to unit length, are far from every class by
Mahalanobis distance (Lee et al., 2018; Müller and Hein, 2025), or if its features are unusually
large. The first knows objects and the second textures. Classes are the predicted ones, so
unlabelled images count too. Two thirds of the patients give the means and the covariance, and the
others show how far a new image of a site's own may lie.
"""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from twopfl_flwr.data.images import Images, Labelled
from twopfl_flwr.learning.models import ModelSpec
from twopfl_flwr.learning.network import Network
from twopfl_flwr.learning.pretrained import last_class_token
from twopfl_flwr.statistics import Declared, Floats, Statistic, Statistics

_MOST_FEATURES, _MOST_IMAGES = 512, 3000
_SHRINKAGE = 0.05
_FAMILIAR = 0.97  # Of the images of the site that lies farthest out.
_SITES = 0.95  # Among many small sites, the very farthest would only be the unluckiest.
_LIMITS = 2 ** np.linspace(-10, 12, 1101)  # Of a mean square.
# The limit on distance is eased where a random direction lies this many times beyond it, or more.
_ROOM = 1.8
_SIZE_MARGIN = 1.25
_BLANK = 2  # Levels between an image's darkest and lightest pixel.


class Familiarity(nn.Module):
    whitening: Tensor
    means: Tensor  # Whitened.
    limit: Tensor  # For each of `distances`.

    def __init__(self, spec: ModelSpec, arrays: Statistics) -> None:
        super().__init__()
        self._spec = spec
        for name in ("whitening", "means", "limit"):
            self.register_buffer(name, torch.tensor(arrays[name], dtype=torch.float32))

    @classmethod
    def of(cls, spec: ModelSpec, arrays: Statistics | None) -> Self | None:
        return cls(spec, arrays) if arrays else None

    def distances(self, features: Tensor) -> Tensor:
        """For each image, from the nearest class and from zero."""
        points = embed(self._spec, features) @ self.whitening
        lengths = points.square().sum(1, keepdim=True) + self.means.square().sum(1)
        nearest = (lengths - 2 * points @ self.means.T).amin(1) / len(self.whitening)
        if self._spec.model.name == "pretrained":
            features = features[:, : last_class_token(features.shape[1]).start]
        return torch.stack([nearest, features.float().square().mean(1)], 1)

    def forward(self, features: Tensor) -> Tensor:
        return ~(self.distances(features) <= self.limit).all(1)  # NaN is unfamiliar too.


def is_blank(pixels: Tensor) -> Tensor:
    """Of images shaped (n, height, width, channels). A model need not tell these by itself."""
    values = pixels.flatten(1, 2).float()
    return (values.amax(1) - values.amin(1)).amax(1) <= _BLANK


def embed(spec: ModelSpec, features: Tensor) -> Tensor:
    if spec.model.name == "pretrained":
        features = features[:, last_class_token(features.shape[1])]
    return F.normalize(features[:, :: -(-features.shape[1] // _MOST_FEATURES)].float())


def width(network: Network) -> int:
    """Of the embedding of its features."""
    blank = torch.zeros(1, *network.spec.input_shape, device=network.device).permute(0, 3, 1, 2)
    return embed(network.spec, network.infer(blank)[1]).shape[1]


def split(data: Labelled) -> tuple[Images, Images]:
    """The images to fit to, and those of other patients to set the limit with."""
    chosen = np.argsort(data.digests, kind="stable")[:_MOST_IMAGES]
    is_spare = data[chosen].grouping()[0] % 3 == 2
    return data.images[chosen[~is_spare]], data.images[chosen[is_spare]]


def declare_sums(classes: int, width: int, images: int) -> Declared:
    images = min(images, _MOST_IMAGES)
    return {
        "feature_counts": Statistic(shape=(classes,), limit=images),
        "feature_sums": Statistic(shape=(classes, width), limit=images * width**0.5, signed=True),
        "feature_products": Statistic(shape=(width, width), limit=images * width, signed=True),
    }


def sums(spec: ModelSpec, logits: Tensor, features: Tensor) -> Statistics:
    points = embed(spec, features).nan_to_num().double().cpu()
    members = F.one_hot(logits.argmax(1), spec.classes).double().cpu()
    return {
        "feature_counts": members.sum(0).numpy(),
        "feature_sums": (members.T @ points).numpy(),
        "feature_products": (points.T @ points).triu().numpy(),
    }


def fit(totals: Statistics) -> Statistics | None:
    """From the total of `sums`. The limit is still to be set. None if images hardly differ."""
    held = totals["feature_counts"] > 0.5
    counts, upper = totals["feature_counts"][held, None], totals["feature_products"]
    means = totals["feature_sums"][held] / counts
    scatter = upper + np.triu(upper, 1).T - (means * counts).T @ means
    if not (spread := scatter.trace() / len(scatter)) > 1e-9:
        return None
    covariance = (scatter + _SHRINKAGE * spread * np.eye(len(scatter))) / counts.sum()
    whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
    return {"whitening": whitening, "means": means @ whitening, "limit": np.full(2, np.inf)}


def fit_centrally(network: Network, data: Labelled) -> Statistics | None:
    """Where the server deals the images, and so has them all."""
    first, spare = split(data)
    if not (len(spare) and (fitted := fit(sums(network.spec, *network.infer(first))))):
        return None
    return with_limit(fitted, reach(network.spec, fitted, network.infer(spare)[1]))


def declare_reach(takes_part: bool) -> Statistic:
    return Statistic(shape=(2, len(_LIMITS)), limit=2 * takes_part)


def reach(spec: ModelSpec, fitted: Statistics, features: Tensor) -> Floats:
    """One site's vote for the limit. A sum of votes does not say whose each is."""
    distances = Familiarity(spec, fitted).distances(features.cpu())
    farthest = np.quantile(distances.nan_to_num().numpy(), _FAMILIAR, axis=0, method="higher")
    steps = _LIMITS[:-1].searchsorted(farthest)
    return np.asarray(steps[:, None] == np.arange(len(_LIMITS)), float)


def with_limit(fitted: Statistics, votes: Floats) -> Statistics | None:
    if not votes.any():
        return None
    distance, size = (_LIMITS[one.cumsum().searchsorted(_SITES * one.sum())] for one in votes)
    whitening, means = fitted["whitening"], fitted["means"]
    at_random = np.square(whitening).mean() + np.square(means).mean(1).min()
    distance *= max(1, at_random / (_ROOM * distance)) ** 0.25
    return fitted | {"limit": np.array([distance, _SIZE_MARGIN * size])}
