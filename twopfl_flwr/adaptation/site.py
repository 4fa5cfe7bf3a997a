"""A site's half of the adaptation: the sums that it sends, and its data as the model then sees it.

The server adds the sums up into a reference, and sends that with every message. What a site makes
of the reference stays at the site.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from twopfl_flwr.adaptation import feature_shift, levels
from twopfl_flwr.adaptation.class_mix import ClassMix, class_sums, declare_sums
from twopfl_flwr.adaptation.stored import Adaptation
from twopfl_flwr.config.schema import MAX_CLIENTS, Settings
from twopfl_flwr.data.images import Dataset, Images, Labelled
from twopfl_flwr.data.local import Site
from twopfl_flwr.evaluation import likeness
from twopfl_flwr.learning.frozen import as_trained
from twopfl_flwr.learning.models import Classifier, ModelSpec
from twopfl_flwr.messages import MOST_IMAGES, Profile, Reference, Subject
from twopfl_flwr.statistics import Declared, Floats, Statistic, Statistics
from twopfl_flwr.storage import checksum

_FOR_LEVELS, _FOR_LIKENESS, _FOR_SHIFT = (
    256,
    1024,
    4096,
)  # Images that a site's look is measured on.
_fitted: dict[tuple[object, ...], "Look"] = {}


@dataclass(frozen=True)
class Look:
    """How a site's images differ from the federation's labelled ones."""

    curves: tuple[levels.Curve, ...] | None = None
    shift: Floats | None = None

    def stored(self, model: Classifier) -> Adaptation | None:
        """For the site's copy of the model. Under a linear head, a shift is a bias on logits."""
        bias = None
        if self.shift is not None and model.standardise:
            scaled = model.standardise.scale.new_tensor(self.shift) * model.standardise.scale
            bias = tuple((-model.get_parameter("head.weight") @ scaled).tolist())
        return Adaptation(levels=self.curves, bias=bias) if self.curves or bias else None

    def unshifted(self, features: Tensor, model: Classifier) -> Tensor:
        """The model's features as a prediction has them, where the shift is in the logits."""
        if self.shift is None or not model.standardise:
            return features
        return features + features.new_tensor(self.shift) * model.standardise.scale


def declare(settings: Settings, subject: Subject, client: Profile, width: int) -> Declared:
    """`width` is that of the subject. The model may have no `features` to standardise."""
    takes_part, classes = client.takes_part(settings.method.types), len(client.labels_by_class)
    if subject == "counts":
        return {
            "labels": Statistic(shape=(classes,), limit=takes_part * client.labelled),
            "unlabelled": Statistic(limit=takes_part * client.unlabelled),
            "repeats": Statistic(limit=MOST_IMAGES * bool(client.scored_on or client.validated_on)),
        }
    is_needed = width > 0 and (settings.dataset.adapt or subject == "appearance")
    labelled = client.labelled * takes_part * is_needed
    # A layer norm keeps a feature below the root of their number.
    largest = 1 if subject == "levels" else width**0.5
    declared = declare_sums(classes, width, labelled, largest)
    if subject == "features":
        images = takes_part * (client.labelled + client.unlabelled)
        declared["images"] = Statistic(limit=images * bool(width))
        declared["sum"] = Statistic(shape=(width,), limit=images * width * largest, signed=True)
        declared["squares"] = Statistic(shape=(width,), limit=images * width * largest**2)
        declared["likeness"] = declare_likeness(settings, client)
    return declared


def declare_likeness(settings: Settings, client: Profile) -> Statistic:
    is_asked = settings.dataset.source == "sites" and client.unlabelled > 0
    return Statistic(limit=likeness.FOREIGN * is_asked)


def survey(
    settings: Settings, subject: Subject, site: Site, reference: Reference, device: torch.device
) -> Statistics:
    """All that `declare` may ask for. Labels that are kept out of training have no part in it."""
    usable = site.usable(settings.recipe.hold_out)
    labelled = usable[usable < len(site.labels)]
    labels = site.labels[labelled]
    if subject == "levels":
        width = site.images.shape[2] * levels.LEVELS
        return class_sums(levels.distributions(site.images[labelled]), labels, site.classes, width)
    curves = _curves(site, reference)
    if settings.model.frozen:  # All of them now, so that no round has to wait.
        _encoded(settings, site.data, curves, device)
    images = _pooled(settings, site.data, curves, device).images
    if subject == "appearance":
        rows = likeness.descriptors(settings.model, images[labelled])
        return class_sums([rows], labels, site.classes, rows.shape[1])
    found = {"likeness": np.array(judge(settings, site, reference, device), float)}
    if settings.model.name != "pretrained":
        return found
    found |= class_sums(_rows(images[labelled]), labels, site.classes, images.shape[2])
    is_left_out = found["likeness"] == likeness.FOREIGN and not len(site.labels)
    return found | feature_sums(images[: 0 if is_left_out else None])


def feature_sums(features: Images) -> Statistics:
    """What standardising them takes."""
    total, squares = np.zeros((2, features.shape[2]))
    for rows in _rows(features):
        total, squares = total + rows.sum(0), squares + np.square(rows).sum(0)
    return {"images": np.array(len(features), float), "sum": total, "squares": squares}


def judge(settings: Settings, site: Site, reference: Reference, device: torch.device) -> int:
    """How like the federation's labelled images its unlabelled ones are, on their curves."""
    if "appearance" not in reference:
        return likeness.ALIKE
    train = _pooled(settings, site.data, _curves(site, reference), device)
    sample = _sample(train[len(site.labels) :], _FOR_LIKENESS)
    own = likeness.descriptors(settings.model, sample)
    return likeness.judge(settings.model, own, reference["appearance"])


def adapted(
    settings: Settings, site: Site, reference: Reference, device: torch.device
) -> tuple[ModelSpec, Site, Look]:
    """The part of the model that trains, and the site's data as that part sees it."""
    look = _look(settings, site, reference, device) if settings.dataset.adapt else Look()
    spec, data = _encoded(settings, site.data, look.curves, device)
    if look.shift is not None and spec.features:
        shift = np.pad(look.shift, (0, spec.features - len(look.shift))).astype(np.float32)
        data = data.with_images(lambda images: images.changed(lambda rows: rows - shift))
    return spec, replace(site, data=data), look


def _look(settings: Settings, site: Site, reference: Reference, device: torch.device) -> Look:
    arrays = (a for subject in ("levels", "features") for a in reference.get(subject, {}).values())
    key = checksum([site.data.train.digests.copy(), *arrays]), settings.model, device
    if look := _fitted.get(key):
        return look
    curves, shift = _curves(site, reference), None
    if (totals := reference.get("features")) and totals["class_counts"].any():
        sample = _sample(_pooled(settings, site.data, curves, device), _FOR_SHIFT)
        mean = np.sum([rows.sum(0) for rows in _rows(sample)], 0) / len(sample)
        shift = feature_shift.fit(mean, len(sample), ClassMix(totals, totals["scale"]))
    if len(_fitted) > MAX_CLIENTS:
        _fitted.clear()
    look = _fitted[key] = Look(curves, shift)
    return look


def _curves(site: Site, reference: Reference) -> tuple[levels.Curve, ...] | None:
    if not ((totals := reference.get("levels")) and totals["class_counts"].any()):
        return None
    return levels.fit(_sample(site.data.train, _FOR_LEVELS), ClassMix(totals))


def _encoded(
    settings: Settings, data: Dataset, curves: tuple[levels.Curve, ...] | None, device: torch.device
) -> tuple[ModelSpec, Dataset]:
    return as_trained(settings, _on_curves(data, curves), device, settings.recipe.augment, curves)


def _on_curves(data: Dataset, curves: tuple[levels.Curve, ...] | None) -> Dataset:
    if not curves:
        return data
    table = levels.table(curves)
    return data.with_images(lambda images: images.with_levels(table))


def _pooled(
    settings: Settings, data: Dataset, curves: tuple[levels.Curve, ...] | None, device: torch.device
) -> Labelled:
    """The training images or, under model=pretrained, their features before any tuning."""
    untuned = settings.but(model=settings.model.but(tuned_blocks=0))
    if settings.model.name != "pretrained":
        return _on_curves(data, curves).train
    return _encoded(untuned, data.with_splits({"train": data.train}), curves, device)[1].train


def _sample(data: Labelled, size: int) -> Images:
    """Drawn by content, so that a few new images hardly change it."""
    return data.images[np.argsort(data.digests, kind="stable")[:size]]


def _rows(features: Images) -> Iterator[Floats]:
    return (chunk[:, 0, 0].astype(float) for chunk in features.chunks())
