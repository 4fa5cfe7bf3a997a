"""FedAvg (McMahan et al., 2017) on true labels, trained as the recipe says.

The other methods build on this one, so that they differ from it only in their use of unlabelled
images.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from twopfl_flwr.config.schema import Settings
from twopfl_flwr.data.images import UNLABELLED, Integers
from twopfl_flwr.learning.augment import mix_up
from twopfl_flwr.learning.batches import draw
from twopfl_flwr.learning.trainer import Batch
from twopfl_flwr.messages import Plan, Profile, Round, Weights
from twopfl_flwr.methods.base import Method, Update, Values
from twopfl_flwr.methods.client import Client
from twopfl_flwr.methods.parts import logit_adjustment
from twopfl_flwr.methods.parts.averaging import weighted_mean
from twopfl_flwr.statistics import Declared, Statistics


class Supervised(Method):
    class State(Method.State):
        class_bias: list[float] | None = None

    state: State

    @classmethod
    def needs_single_updates(cls, settings: Settings) -> bool:
        return settings.recipe.weighting == "type" or cls.aggregate is not Supervised.aggregate

    def plan(self, round: Round) -> Plan:
        return Plan(phase="Labels only")

    def statistics(self, round: Round, plan: Plan, client: Profile) -> Declared:
        # The first models are too raw to learn a bias from.
        if self.recipe.class_bias and round.number > 2:
            return {"class_mass": logit_adjustment.declare_mass(client.labels_by_class)}
        return {}

    def weight_limit(self, client: Profile) -> float:
        return self._label_weight(client.labels_by_class) * client.labelled + client.unlabelled

    def aggregate(self, round: Round, updates: Iterable[Update]) -> Weights | None:
        by_type = self.recipe.weighting == "type"
        return weighted_mean((u.weights, u.weight, by_type and u.client.type) for u in updates)

    def update(self, round: Round, plan: Plan, totals: Statistics) -> None:
        if "class_mass" in totals:
            self.state.class_bias = logit_adjustment.next_bias(
                self.state.class_bias, totals["class_mass"], self.federation.labels_by_class
            )

    def class_bias(self) -> list[float] | None:
        return self.state.class_bias

    def evaluate(self, client: Client) -> Values:
        if not client.is_asked_for("class_mass"):
            return {}
        return {
            "class_mass": logit_adjustment.measure_mass(client, self.federation.labels_by_class)
        }

    def train(self, client: Client) -> Values | None:
        self.fit(client)
        return None

    def fit(self, client: Client, pseudo_labels: Tensor | None = None, strength: float = 0) -> None:
        """Train on the true labels and on `pseudo_labels`: -1 or a class for each unlabelled image.

        `strength` is that of the pseudo-labelled images' augmentation.
        """
        labels = client.labels
        if pseudo_labels is not None:
            client.report_pseudo_labels(pseudo_labels)
            labels = np.concatenate([labels, pseudo_labels.cpu().numpy()])
        if count := int(np.count_nonzero(labels != UNLABELLED)):
            steps = client.steps(count)
            batches = self.batches(client, labels, steps, self.recipe.batch_size, strength)
            client.fit(batches, steps, self.weight_of(client, count - len(client.labels)))

    def batches(
        self, client: Client, labels: Integers, steps: int, size: int, strength: float = 0
    ) -> Iterator[Batch]:
        """Mixed `images` and `targets`, and `offsets`. `labels` are those of `client.images`."""
        device, positions = client.network.device, np.flatnonzero(labels != UNLABELLED)
        targets = F.one_hot(torch.from_numpy(labels[positions]), self.federation.classes)
        targets = targets.to(device, torch.float32)
        shares = torch.ones(len(positions), device=device)
        shares[: len(client.labels)] = self.supervised_weight
        shares /= shares.sum()
        offsets = torch.zeros_like(targets[0])
        if self.recipe.adjust_logits:
            offsets = logit_adjustment.offsets(
                shares @ targets, self.federation.labels_by_class, client.plan.unlabelled
            )

        def prepare(picks: Integers) -> Batch:
            images = client.view(positions[picks], strength * (picks >= len(client.labels)))
            picked = targets[torch.from_numpy(picks).to(device)]
            images, mixed = mix_up(images, picked, self.recipe.mixup, client.rng)
            return {"images": images, "targets": mixed}

        order = draw(shares.cpu().numpy(), steps * size, client.rng)
        return (batch | {"offsets": offsets} for batch in client.batches(order, size, prepare))

    @property
    def supervised_weight(self) -> float:
        """How many unlabelled images one true label weighs, so that the labels get `label_share`.

        Rejected images count in this too, so that a few accepted ones cannot outweigh the labels.
        """
        share, federation = self.recipe.label_share, self.federation
        return max(1.0, share / (1 - share) * federation.unlabelled / max(federation.labelled, 1))

    def weight_of(self, client: Client, unlabelled: int) -> float:
        """The weight of an update on the client's labels and on this many unlabelled images."""
        return self._label_weight(client.labels_by_class) * len(client.labels) + unlabelled

    def _label_weight(self, labels_by_class: list[int]) -> float:
        """The mean weight of one of a client's labels."""
        counts = np.add(self.federation.labels_by_class, 1)
        # Otherwise a class that only a small client holds is outvoted.
        by_class = counts.mean() / counts if self.recipe.weighting == "classes" else counts**0.0
        total = self.supervised_weight * float(by_class @ labels_by_class)
        return total / max(sum(labels_by_class), 1)
