"""Keeps count of the classes among the unlabelled images, and holds the model to that count.

Left to feed on its own pseudo-labels, a model lets one class swallow its look-alikes within a few
rounds. That shows up in class totals, which clients can report.
"""

import numpy as np
from numpy.typing import NDArray

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.strategy.rarity import upheld_totals
from twopfl_flwr.strategy.tally import Tally

_FITTING_ITERATIONS = 30
# The variance of a model's estimate of a class's share, over that of its labels' own count.
_MODEL_NOISE = 4
# By client, the class totals that its next pseudo-labels stay near.
Anchors = dict[str, list[float]]


def next_anchors(anchors: Anchors, settings: Settings, tally: Tally, labels: list[int]) -> Anchors:
    """Each round's totals stay near the last's, which allows slow corrections but no runaway."""
    shares = settings.class_shares
    if not tally.class_totals or not (settings.recipe.labelling.anchor or shares):
        return anchors
    if not shares and not anchors:
        # A first guess at a client's class mix can all but lose a class that the model doubts.
        totals = (tally.unlabelled_confidence.sum(1) + tally.predicted) / 2
        shares = tuple(estimate_shares(totals, np.array(labels)))
    before = np.sum(list(anchors.values()), 0)
    anchors = anchors | {
        client: list(map(float, totals)) for client, totals in tally.class_totals.items()
    }
    table = np.array(list(anchors.values()))
    if shares := shares or upheld_totals(table.sum(0), before, labels):
        table = fit_to_shares(table, np.array(shares))
    return dict(zip(anchors, table.tolist(), strict=True))


def fit_to_shares(table: NDArray[np.float64], shares: NDArray[np.float64]) -> NDArray[np.float64]:
    """Scale the clients' totals to fit both their sizes and the federation's class shares."""
    sizes = table.sum(1, keepdims=True)
    table = table + 0.5  # So that a class which nobody predicted can still be given its share.
    for _ in range(_FITTING_ITERATIONS):
        table *= shares / table.sum(0)
        table *= sizes / table.sum(1, keepdims=True)
    return table


def estimate_shares(
    predicted: NDArray[np.float64], labels: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Move the predicted totals toward the labels' shares, as far as the two agree already.

    Labels drawn like the other images differ from the prediction by little more than noise, and
    then correct it. Labels from clients with other class mixes differ by far more, and are ignored.
    """
    gaps = np.log((labels + 1) / (predicted + 1))
    gaps -= np.average(gaps, weights=labels + 1)
    surprise = gaps**2 @ (labels + 1) / (1 + _MODEL_NOISE) / (len(gaps) - 1)
    trust = _MODEL_NOISE / (1 + _MODEL_NOISE) / max(1, surprise) ** 2
    return np.asarray((predicted + 1) * np.exp(trust * gaps))
