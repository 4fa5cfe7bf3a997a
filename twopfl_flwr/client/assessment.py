"""A site's verdict on the final model."""

import numpy as np
from numpy.typing import ArrayLike

from twopfl_flwr.adaptation.site import Look
from twopfl_flwr.client.alone import train_alone
from twopfl_flwr.data.images import Labelled
from twopfl_flwr.data.local import Site, enough
from twopfl_flwr.evaluation import familiarity, intervals, likeness
from twopfl_flwr.evaluation.scoring import Scored
from twopfl_flwr.learning.trainer import Trainer
from twopfl_flwr.messages import FAMILIARITY, Assessment, Reference, Weights

_FOR_COLLAPSE = 1000


def perform(
    request: Assessment,
    site: Site,
    look: Look,
    trainer: Trainer,
    reference: Reference,
    baseline: Weights | None,
) -> dict[str, ArrayLike]:
    """Returns the statistics that strategy/assessment.py has declared."""
    asked, settings, network = request.statistics, request.settings, trainer.network
    values: dict[str, ArrayLike] = {}
    if "reach" in asked:
        _, spare = familiarity.split(site.data.train[site.usable(settings.recipe.hold_out)])
        if len(spare):
            features = look.unshifted(network.infer(spare)[1], network.model)
            values["reach"] = familiarity.reach(network.spec, reference[FAMILIARITY], features)
    if "collapse" in asked and len(site.unlabelled) >= site.fewest_scored:
        sample = site.unlabelled[:: -(-len(site.unlabelled) // _FOR_COLLAPSE)]
        predicted = network.infer(sample)[0].argmax(1).cpu().numpy()
        labels = request.federation.labels_by_class
        values["collapse"] = likeness.collapse(predicted, site.labels, labels)
    if "hits" not in asked:
        return values

    parts = _scored(request, site)
    scored = Scored.of(network, parts, request.decision, site.data.classes)
    values |= {"hits": scored.hits(), "correct": scored.moments()}
    if "confusion" in asked:
        details = scored.details()
        # Rounded, as a bin may hold a single image.
        values |= details | {"confidence_percent": np.rint(details["confidence_percent"])}
    if baseline is not None:
        others = {"labels_only": baseline, "alone": train_alone(settings, site, trainer)}
        for name, weights in others.items():
            if weights is not None:
                network.load(weights)
                right = Scored.of(network, parts).right
                outcomes = right, scored.right & ~right, right & ~scored.right
                values[name] = np.array([intervals.moments(o, scored.patients) for o in outcomes])
    return values


def _scored(request: Assessment, site: Site) -> list[Labelled]:
    if request.trained_at is None or site.name in request.trained_at:
        return site.scored(request.settings.recipe.hold_out)
    return [enough(part.only_labelled(), site.fewest_scored) for part in site.data.splits.values()]
