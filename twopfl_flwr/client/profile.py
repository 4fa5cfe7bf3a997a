"""What a site holds, in counts."""

import numpy as np

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.data import holdout
from twopfl_flwr.data.local import Site
from twopfl_flwr.messages import Profile


def profile_of(site: Site, settings: Settings) -> Profile:
    reserved, tests = holdout.reserve(site.data, settings.recipe.hold_out), site.data.scored
    return Profile(
        name=site.name,
        labels_by_class=np.bincount(site.labels, minlength=site.classes).tolist(),
        held_out=len(reserved.held_out),
        unlabelled=len(site.unlabelled),
        scored_on=len(reserved.scored) + sum(map(len, tests)),
        validated_on=len(site.data.val or ()),
        tested_on=sum(map(len, tests)),
        channels=3 if site.images.shape[2] == 3 else 1,
        repeats=site.data.repeats + reserved.repeats,
        fingerprint=site.data.fingerprint,
        scale=site.data.own_scale,
    )
