"""CBAFed (Li, Li and Wang, CVPR 2023), checked against github.com/minglllli/CBAFed.

After a warm-up on true labels, clients fix their pseudo-labels once a round. A class that had a
larger share of the last round's labels needs more confidence. A rejected image takes its runner-up
if that is a tail class. Residual weight connections blend earlier weights back in.

Departures from the authors' code:
- The optimiser, the steps, the weights in the average, MixUp and logit adjustment are the recipe's.
  Their labelled clients train eleven times as long as the others.
- A labelled client blends once a round, with the weights that it was sent, and not in the warm-up.
  Theirs blends every five epochs, with its weights after the first.
- Pseudo-labels are those of the plain images, not of the augmented views that train.
- A client may hold both labelled and unlabelled images.
- The defaults are tuned for short runs. Theirs are a base of 0.84 and a `client_residual` of 0.8.
"""

from collections.abc import Iterable

import numpy as np
import torch

from twopfl_flwr.config.schema import Fraction, PositiveCount, Settings
from twopfl_flwr.data.images import UNLABELLED
from twopfl_flwr.messages import EVERY_TYPE, Plan, Profile, Round, Weights
from twopfl_flwr.methods.base import Update, Values
from twopfl_flwr.methods.client import Client
from twopfl_flwr.methods.parts.pseudo_labels import accept
from twopfl_flwr.methods.supervised import Supervised
from twopfl_flwr.statistics import Declared, Floats, Statistic, Statistics


class CBAFed(Supervised):
    class Arguments(Supervised.Arguments):
        base: Fraction = 0.7  # τ
        cap: Fraction = 0.95  # On any class's threshold.
        tail: Fraction = 0.03  # A class with a smaller share is a tail class.
        client_residual: Fraction = 0.4  # The share of the earlier weights in a blend.
        server_residual: Fraction = 0.5
        skip: PositiveCount = 5  # Rounds between the server's blends.

    class State(Supervised.State):
        accepted: list[float] | None = None  # By class, the last round's pseudo-labels.

    arguments: Arguments
    state: State

    @classmethod
    def needs_single_updates(cls, settings: Settings) -> bool:
        return cls.aggregate is not CBAFed.aggregate or Supervised.needs_single_updates(settings)

    def plan(self, round: Round) -> Plan:
        if round.stage == 0:
            return Plan(phase="Warm-up")
        shares = self._shares()
        thresholds = (self.arguments.base + shares - shares.std(ddof=1)).clip(0, self.arguments.cap)
        return Plan(
            phase="CBAFed", types=EVERY_TYPE, unlabelled=True, thresholds=thresholds.tolist()
        )

    def statistics(self, round: Round, plan: Plan, client: Profile) -> Declared:
        accepted = Statistic(shape=(self.federation.classes,), limit=client.unlabelled)
        declared = super().statistics(round, plan, client)
        return declared | {"accepted": accepted} if plan.unlabelled else declared

    def aggregate(self, round: Round, updates: Iterable[Update]) -> Weights | None:
        weights = super().aggregate(round, updates)
        since_warm_up = round.number - round.stage_lengths[0]
        if weights is not None and since_warm_up >= 0 and since_warm_up % self.arguments.skip == 0:
            earlier = self.memory.get("weights", weights)
            weights = weights + self.arguments.server_residual * (earlier - weights)
            self.memory["weights"] = weights
        return weights

    def update(self, round: Round, plan: Plan, totals: Statistics) -> None:
        super().update(round, plan, totals)
        if plan.unlabelled:
            self.state.accepted = totals["accepted"].tolist()

    def train(self, client: Client) -> Values | None:
        if not client.plan.thresholds:
            return super().train(client)
        labels, start = None, client.network.flat.clone()
        if len(client.unlabelled):
            probabilities = self.predict(client)
            labels = accept(probabilities, client.plan.thresholds)
            runner_up = probabilities.topk(2).indices[:, 1]
            in_tail = torch.from_numpy(self._shares() < self.arguments.tail).to(labels.device)
            labels = runner_up.where((labels == UNLABELLED) & in_tail[runner_up], labels)
        self.fit(client, labels)
        if len(client.labels):
            client.network.flat.lerp_(start, self.arguments.client_residual)
        if labels is None:
            return None
        accepted = labels[labels != UNLABELLED].bincount(minlength=self.federation.classes)
        return {"accepted": accepted.cpu().numpy()}

    def _shares(self) -> Floats:
        """Of the labels, true or not. They are scaled as if there were ten classes."""
        counts = np.add(self.federation.labels_by_class, self.state.accepted or 0.0)
        return np.asarray(counts / counts.sum() * len(counts) / 10)
