"""Consistency regularisation: what FixMatch, SAGE and RSCFed share."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from twopfl_flwr.config.schema import Amount, PositiveCount
from twopfl_flwr.data.images import Integers
from twopfl_flwr.learning.batches import draw
from twopfl_flwr.learning.trainer import Batch, Forward
from twopfl_flwr.messages import EVERY_TYPE, Plan, Round
from twopfl_flwr.methods.client import Client
from twopfl_flwr.methods.supervised import Supervised


class Consistency(Supervised):
    """Trains on true labels, plus a loss between two views of each unlabelled image."""

    class Arguments(Supervised.Arguments):
        warm_up: bool = True
        unlabelled_ratio: PositiveCount = 2  # μ: unlabelled images for each labelled one in a step.
        unlabelled_weight: Amount = 1.0  # λ

    arguments: Arguments

    def plan(self, round: Round) -> Plan:
        if self.arguments.warm_up and round.stage == 0:
            return Plan(phase="Warm-up")
        return Plan(phase=type(self).__name__, types=EVERY_TYPE, unlabelled=True)

    def train(self, client: Client) -> None:
        if not (client.plan.unlabelled and len(client.unlabelled)):
            self.fit(client)
            return
        steps = client.steps(len(client.images))
        weight = self.weight_of(client, len(client.unlabelled))
        # Orthogonalised steps ignore the scale of the loss, so λ must act on the rate instead.
        rate = 1 if len(client.labels) else self.arguments.unlabelled_weight
        client.fit(self.joint_batches(client, steps), steps, weight, self.loss, rate)

    def joint_batches(self, client: Client, steps: int) -> Iterator[Batch]:
        size, labels = self.recipe.batch_size, client.labels
        labelled = max(1, size // (1 + self.arguments.unlabelled_ratio)) if len(labels) else 0
        order = draw(np.ones(len(client.unlabelled)), steps * (size - labelled), client.rng)
        views = client.batches(
            len(labels) + order, size - labelled, lambda picks: self.views(client, picks)
        )
        if not labelled:
            return views
        return map(dict.__or__, self.batches(client, labels, steps, labelled), views)

    def loss(self, model: Forward, batch: Batch) -> Tensor:
        """All views share one forward pass, and so BatchNorm's statistics."""
        names = [name for name in ("images", "weak", "student") if name in batch]
        outputs = model(torch.cat([batch[name] for name in names]))
        logits = dict(zip(names, outputs.split([len(batch[n]) for n in names]), strict=True))
        if "images" not in batch:
            return self.unlabelled_loss(logits, batch)
        supervised = F.cross_entropy(logits["images"] + batch["offsets"], batch["targets"])
        return supervised + self.arguments.unlabelled_weight * self.unlabelled_loss(logits, batch)

    @abstractmethod
    def views(self, client: Client, positions: Integers) -> Batch:
        """The `student` view that trains, a `weak` one if the model is to see it, and targets."""

    @abstractmethod
    def unlabelled_loss(self, logits: Batch, batch: Batch) -> Tensor:
        """`logits` has those of each view."""
