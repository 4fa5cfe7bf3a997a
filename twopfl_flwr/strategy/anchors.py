"""Remembers how many of each class a client's unlabelled images last seemed to hold.

Left to feed on its own pseudo-labels, a model lets one class swallow its look-alikes within a few
rounds. Holding each round's totals near the last allows slow corrections, but no such runaway.
"""

import numpy as np

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.messages import Histogram

_FITTING_ITERATIONS = 30


class Anchors:
    def __init__(self, settings: Settings, totals: dict[str, list[float]]) -> None:
        self._shares = settings.class_shares
        self._wanted = settings.recipe.labelling.anchor or self._shares is not None
        self._totals = totals

    def observe(self, client: str, confidence: Histogram) -> None:
        if self._wanted:
            self._totals[client] = [float(sum(row)) for row in confidence]

    def by_client(self) -> dict[str, list[float]]:
        """If the user gave class shares, totals are scaled to fit them and each client's size."""
        if not self._shares or not self._totals:
            return self._totals
        table = np.array(list(self._totals.values()))
        sizes = table.sum(1, keepdims=True)
        table += 0.5  # So that a class which nobody predicted can still be given its share.
        for _ in range(_FITTING_ITERATIONS):
            table *= self._shares / table.sum(0)
            table *= sizes / table.sum(1, keepdims=True)
        return dict(zip(self._totals, table.tolist(), strict=True))
