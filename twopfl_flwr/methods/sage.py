"""SAGE (Liu et al., "Mind the Gap", CVPR 2025), checked against github.com/Jay-Codeman/SAGE.

As FixMatch, but the client's model labels the weak view too. Where it is confident, the target is a
blend of its label and the global model's, which leans to the global one as their confidences
differ. Where only the global model is confident, the target is that model's label.

Departures from the authors' code: those of fixmatch.py, and labelled images do not also serve as
unlabelled ones. The reported pseudo-labels are the global model's.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from twopfl_flwr.config.schema import Amount
from twopfl_flwr.data.images import Integers
from twopfl_flwr.learning.trainer import Batch
from twopfl_flwr.methods.client import Client
from twopfl_flwr.methods.fixmatch import FixMatch
from twopfl_flwr.methods.parts.pseudo_labels import accept


class SAGE(FixMatch):
    class Arguments(FixMatch.Arguments):
        kappa: Amount = math.log(2) / 0.05  # The labels weigh the same at a gap of 0.05.

    arguments: Arguments

    def views(self, client: Client, positions: Integers) -> Batch:
        weak, strong = client.view(positions), client.view(positions, self.arguments.strength)
        probabilities = client.infer(client.teacher, weak)
        client.report_pseudo_labels(accept(probabilities, client.plan.thresholds or []), positions)
        return {"weak": weak, "student": strong, "global": probabilities}

    def unlabelled_loss(self, logits: Batch, batch: Batch) -> Tensor:
        threshold, classes = self.arguments.threshold, self.federation.classes
        # The global model's confidence includes the class bias, so the local one's must too.
        weak = logits["weak"].detach() + logits["weak"].new_tensor(self.class_bias() or 0)
        local, by_global = weak.softmax(1).max(1), batch["global"].max(1)
        gap = (local.values - by_global.values).abs()
        local_share = (torch.exp(-self.arguments.kappa * gap) * (local.values >= threshold))[
            :, None
        ]
        targets = local_share * F.one_hot(local.indices, classes)
        targets += (1 - local_share) * F.one_hot(by_global.indices, classes)
        confident = torch.maximum(local.values, by_global.values) >= threshold
        # It has the gradient of the paper's Kullback-Leibler divergence.
        return (F.cross_entropy(logits["student"], targets, reduction="none") * confident).mean()
