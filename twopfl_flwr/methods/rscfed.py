"""RSCFed (Liang et al., CVPR 2022), checked against github.com/xmed-lab/RSCFed.

Clients train on their unlabelled images against a mean teacher, which stays at the client. The
server averages random subsets of the updates, in which a client weighs less the further it lies
from the subset's mean, and then averages those. So the server needs each client's own update.

Departures from the authors' code:
- The optimiser, the steps and the loss on true labels are the recipe's. So is the extra weight of
  labelled clients, which they set by hand for each data set.
- A client trains once a round, however many subsets it is in.
- Distance is one norm over all weights, not a sum over the layers, and one β serves every subset.
  Theirs is 100 in a subset with labels, and else 10,000.
- The teacher averages BatchNorm's statistics too.
- Their supervised pretraining is the first stage of `rounds`.
- A client without labels scales its learning rate by λ, not its loss. One with both kinds of image
  adds the two losses.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from twopfl_flwr.config.schema import Amount, Fraction, PositiveAmount, PositiveCount
from twopfl_flwr.data.images import Integers
from twopfl_flwr.learning.trainer import Batch
from twopfl_flwr.messages import Round, Weights
from twopfl_flwr.methods.base import Update
from twopfl_flwr.methods.client import Client
from twopfl_flwr.methods.consistency import Consistency
from twopfl_flwr.seeding import generator


class RSCFed(Consistency):
    class Arguments(Consistency.Arguments):
        unlabelled_weight: Amount = 0.02
        decay: Fraction = 0.999  # Of the teacher's moving average.
        temperature: PositiveAmount = 0.5  # It sharpens the teacher's probabilities.
        subsets: PositiveCount = 3  # M
        subset_size: PositiveCount = 5  # K
        beta: Amount = 100.0

    arguments: Arguments

    def aggregate(self, round: Round, updates: Iterable[Update]) -> Weights | None:
        if not self.plan(round).unlabelled:
            return super().aggregate(round, updates)
        if not (received := list(updates)):
            return None
        rng, size = (
            generator(self.settings.seed, "subsets", round.number),
            self.arguments.subset_size,
        )
        subsets = [rng.permutation(len(received))[:size] for _ in range(self.arguments.subsets)]
        models = [self._consensus([received[index] for index in subset]) for subset in subsets]
        return np.asarray(np.mean(models, axis=0), np.float32)

    def _consensus(self, subset: list[Update]) -> np.ndarray:
        models = np.array([update.weights for update in subset])
        weights = np.array([update.weight for update in subset])
        distances = np.linalg.norm(models - np.average(models, 0, weights), axis=1)
        sizes = [update.client.labelled + update.client.unlabelled for update in subset]
        penalties = self.arguments.beta * distances / sizes
        return np.asarray(np.average(models, 0, weights * np.exp(penalties.min() - penalties)))

    def joint_batches(self, client: Client, steps: int) -> Iterator[Batch]:
        """The teacher labels each batch, and follows the student after each step."""
        teacher, memory = client.teacher, client.memory
        if "teacher" in memory:
            teacher.load(memory["teacher"])
        taken = int(memory.get("steps", 0))
        for step, batch in enumerate(super().joint_batches(client, steps), taken):
            # Without the class bias, which the student does not see either.
            logits = client.infer(teacher, batch["teacher_view"]).log() - teacher.model.class_bias
            yield batch | {"teacher": (logits / self.arguments.temperature).softmax(1)}
            decay = min(1 - 1 / (step + 1), self.arguments.decay)
            teacher.flat.lerp_(client.network.flat, 1 - decay)
        memory.update(teacher=teacher.weights(), steps=np.array(taken + steps))

    def views(self, client: Client, positions: Integers) -> Batch:
        """Both are weakly augmented."""
        return {"teacher_view": client.view(positions), "student": client.view(positions)}

    def unlabelled_loss(self, logits: Batch, batch: Batch) -> Tensor:
        return torch.square(logits["student"].softmax(1) - batch["teacher"]).sum(1).mean()
