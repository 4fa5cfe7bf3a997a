"""How often the global model gives each class to a site's labelled images, against the truth."""

import numpy as np

from twopfl_flwr.client.site import Site
from twopfl_flwr.data.images import Integers, rank_in_class
from twopfl_flwr.learning.network import Network
from twopfl_flwr.messages import BALANCE_UNITS, Balance

_SAMPLE = 512
# A sum over fewer images, or ruled by one, would come too close to a single image's value.
_FEWEST, _MOST_FOR_ONE = 5, 0.5
# A class with few labels is known by heart, and so looks better served than it is on new images.
# It must win by this margin, over the square root of its labels (after Cao et al., 2019).
_MARGIN = 3
_TEMPERATURE = 0.5  # Below 1, as MixUp leaves a model less sure than it could be.


def measure_balance(
    network: Network,
    site: Site,
    positions: Integers,
    federation_labels: list[int],
    shift: list[float] | None,
    rng: np.random.Generator,
) -> Balance | None:
    """Images are weighted so that, over the federation, every class counts the same."""
    if len(positions) < _FEWEST:
        return None
    positions = rng.permutation(positions)
    labels = site.labels[positions]
    counts = np.bincount(labels, minlength=site.classes)
    each = max(1, _SAMPLE // int(np.count_nonzero(counts)))
    taken = rank_in_class(labels) < each
    due = BALANCE_UNITS * counts / np.maximum(federation_labels, np.maximum(counts, 1))
    weights = (due / counts.clip(1, each))[labels[taken]]
    if weights.max() > _MOST_FOR_ONE * weights.sum():
        return None
    logits, _ = network.infer(site.images[positions[taken]])
    logits -= logits.new_tensor(shift or 0)  # Or the class bias would undo it.
    margins = _MARGIN * logits.new_tensor(federation_labels).add(1).rsqrt()
    given = weights @ ((logits - margins) / _TEMPERATURE).softmax(1).cpu().numpy()
    # Rounding at random keeps the sum over many small sites true.
    due, given = (np.array([due, given]) + rng.random(site.classes)).astype(int).tolist()
    return Balance(due=due, given=given)
