"""What a site holds, in counts, and what its policy lets it say."""

import math
from dataclasses import replace

import numpy as np

from twopfl_flwr.client import private
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.data import holdout
from twopfl_flwr.data.images import Integers
from twopfl_flwr.data.local import Site
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.messages import MOST_IMAGES, Profile
from twopfl_flwr.privacy.policy import Policy, Refusal, Rule
from twopfl_flwr.statistics import Statistics


def profile_of(site: Site, settings: Settings) -> Profile:
    """With its true counts."""
    share = settings.recipe.hold_out
    scored, repeats = (
        site.scored(share),
        site.data.repeats + holdout.reserve(site.data, share).repeats,
    )
    return Profile(
        name=site.name,
        labels_by_class=np.bincount(site.labels, minlength=site.classes).tolist(),
        held_out=len(site.held_out(share)),
        unlabelled=len(site.unlabelled),
        scored_on=sum(map(len, scored)),
        validated_on=len(site.val),
        tested_on=sum(map(len, scored[1:])),
        channels=3 if site.images.shape[2] == 3 else 1,
        repeats=repeats * (repeats >= site.fewest_scored),
        fingerprint=site.data.fingerprint,
        scale=site.data.own_scale,
    )


def public_profile(site: Site, settings: Settings, policy: Policy) -> Profile:
    """What the server is told."""
    own = profile_of(site, settings)
    if settings.is_private:  # Nothing in it depends on the images.
        if own.scale and not own.scale.stated:
            raise TwopflError(
                f"{site.name} has deep images, whose scale privacy.epsilon cannot take from their "
                "values. State it in the site's twopfl.toml, as in range = [0, 4095]."
            )
        return Profile(
            name=own.name,
            labels_by_class=[MOST_IMAGES] * site.classes,
            unlabelled=MOST_IMAGES,
            scored_on=MOST_IMAGES * policy.share_scores,
            held_out=0,
            validated_on=0,
            channels=3 if settings.engine == "deployment" else own.channels,
            scale=own.scale,
            bounded=True,
            withholds=[] if policy.share_scores else ["share_scores"],
        )
    if own != profile_of(Site(site.name, site.data), settings) or not policy.share_scores:
        rule: Rule = "min_images" if policy.share_scores else "share_scores"
        own = own.but(withholds=[rule])
    if not settings.masks:
        return own
    counts = ("held_out", "unlabelled", "scored_on", "validated_on", "tested_on")
    return own.but(
        **{name: MOST_IMAGES * bool(getattr(own, name)) for name in counts},
        labels_by_class=[MOST_IMAGES * bool(own.labelled)] * site.classes,
        repeats=0,
        bounded=True,
    )


def counts(site: Site, settings: Settings) -> Statistics:
    """Those that its public profile has left out, to be summed under masks."""
    own = profile_of(site, settings)
    found = {"labels": own.labels_by_class, "unlabelled": own.unlabelled, "repeats": own.repeats}
    return {name: np.array(count, float) for name, count in found.items()}


def under(policy: Policy, site: Site, settings: Settings) -> Site:
    """Scores on too few images are left out. Training on too few is refused."""
    share, fewest = settings.recipe.hold_out, policy.min_images
    if fewest and settings.is_private:
        # Leaving a class out would let one image change the scores by many.
        train, scored = private.split(site.data, share)
        for part in [train, *(scored if policy.share_scores else [])]:
            _check_enough(site, part.labels, fewest)
    elif fewest:
        _check_enough(site, site.data.train.labels[site.usable(share)], fewest)
    withheld = fewest if policy.share_scores else math.inf
    validated = fewest if settings.masks else withheld
    return replace(site, fewest_scored=withheld, fewest_validated=validated)


def _check_enough(site: Site, labels: Integers, fewest: int) -> None:
    kinds = [*site.data.classes, "no label"]
    for label, count in zip(*np.unique(labels, return_counts=True), strict=True):
        if count < fewest:
            raise Refusal(
                "min_images",
                f"Its images with {kinds[label]} would give a count of {count}. Add more, move "
                f"them away, or lower min_images from {fewest}.",
            )
