"""Takes a site's look out of its features, by shifting them all alike.

Subtracting the site's mean would take out its class mix as well. So the shift is as strong as the
site differs from every mix of the classes, and is nothing at a site that differs only in its mix.
"""

import numpy as np

from twopfl_flwr.adaptation.class_mix import ClassMix
from twopfl_flwr.statistics import Floats

# A look this far off, as a share of the variance within a class, is taken out by half.
_HALF_AT = 0.1
_WEAKEST = 0.2


def fit(mean: Floats, images: int, labelled: ClassMix) -> Floats | None:
    """What to subtract from the features of a site whose images have this `mean`."""
    distance, chance = labelled.unexplained(mean, images)
    if distance <= 2 * chance:
        return None
    gap = (distance - chance) / labelled.variance
    if (strength := gap**2 / (gap**2 + _HALF_AT**2)) < _WEAKEST:
        return None
    # The look distorts the site's apparent class mix, so that is only half believed.
    shares = (labelled.nearest(mean) + labelled.shares) / 2
    return np.asarray(strength * (mean - shares @ labelled.means))
