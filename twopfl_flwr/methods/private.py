"""Differentially private gradient descent (Abadi et al., 2016) on a linear head, in full batches.

Sampling would have to stay secret from the server to buy anything, and full batches suit a small
head best (Mehta et al., 2023). The sites' half is in client/private.py.
"""

from twopfl_flwr.messages import Plan, Round, Weights
from twopfl_flwr.methods.base import Method
from twopfl_flwr.methods.client import Client
from twopfl_flwr.statistics import Statistics

_RATE = 180.0  # Without momentum, so that every round's noise weighs the same, and averages out.
# Few labels get smaller steps, or noise alone would make the model confident.
_LABELS_PER_NOISE = 600


class PrivateDescent(Method):
    def plan(self, round: Round) -> Plan:
        return Plan(phase="Private training")

    def step(self, round: Round, weights: Weights, totals: Statistics) -> Weights:
        total = totals["gradient"]
        noise = total.sum(0).std() / len(total) ** 0.5  # Without it, the classes' rows cancel.
        gradient = total.ravel() / max(self.federation.labelled, _LABELS_PER_NOISE * noise, 1)
        weights[: len(gradient)] -= _RATE * gradient  # The head's weights come first.
        return weights

    def train(self, client: Client) -> None:
        raise NotImplementedError("Sites send a gradient instead.")
