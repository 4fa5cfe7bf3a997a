"""Keeps count of the classes among the unlabelled images, and holds the model to that count.

Left to feed on its own pseudo-labels, a model lets one class swallow its look-alikes within a few
rounds. And when look-alikes live at different clients, no client's loss says where the line
between them lies, so it wanders. Both show up in class totals, which clients can report.
"""

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.strategy.tally import Tally

_FITTING_ITERATIONS = 30
# The variance of a model's estimate of a class's share, over that of its labels' own count.
_MODEL_NOISE = 4
# Added to both sides of a ratio of totals, so that a few images move the bias little.
_PRIOR_COUNT = 10


class Counts(BaseModel):
    by_client: dict[str, list[float]] = {}  # What each client's next pseudo-labels stay near.
    bias: list[float] | None = None  # Added to the global model's logits, except in training.

    @property
    def shares(self) -> list[float] | None:
        if not self.by_client:
            return None
        totals = np.sum(list(self.by_client.values()), 0) + 1
        shares: list[float] = (totals / totals.sum()).tolist()
        return shares


def update_counts(counts: Counts, settings: Settings, tally: Tally, labels: list[int]) -> None:
    """Each round's totals stay near the last's, which allows slow corrections but no runaway."""
    labelling, shares = settings.recipe.labelling, settings.class_shares
    if not tally.confidence or not (labelling.anchor or shares):
        return
    if not shares and not counts.by_client:
        # A first guess at a client's class mix can all but lose a class that the model doubts.
        totals = (tally.unlabelled_confidence.sum(1) + tally.predicted) / 2
        shares = tuple(estimate_shares(totals, np.array(labels)))
    for client, confidence in tally.confidence.items():
        counts.by_client[client] = [float(sum(row)) for row in confidence]
    if shares:
        table = fit_to_shares(np.array(list(counts.by_client.values())), np.array(shares))
        counts.by_client = dict(zip(counts.by_client, table.tolist(), strict=True))
    if labelling.correct_bias:
        wanted = np.sum([counts.by_client[client] for client in tally.confidence], 0)
        step = np.log((wanted + _PRIOR_COUNT) / (tally.predicted + _PRIOR_COUNT))
        counts.bias = np.add(counts.bias or 0, step.clip(-1, 1)).tolist()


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
