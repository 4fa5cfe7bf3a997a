"""FedAvg with FixMatch (Sohn et al., NeurIPS 2020).

The global model labels a weakly augmented view of each unlabelled image. Where it is confident, the
client trains on a strongly augmented view.

Departures from the paper:
- The optimiser, the steps, the weights in the average and the loss on true labels are the recipe's.
  A step trains on `recipe.batch_size` images, labelled and unlabelled together.
- Labels come from the round's global model, not from the one in training.
- A client without labels scales its learning rate by λ, not its loss.
- Strong augmentation is a larger warp, a change of contrast and Cutout, not RandAugment.
- The first stage of `rounds` is a warm-up on true labels, unless `warm_up` is false.
"""

from torch import Tensor
from torch.nn import functional as F

from twopfl_flwr.config.schema import Amount, Fraction
from twopfl_flwr.data.images import UNLABELLED, Integers
from twopfl_flwr.learning.trainer import Batch
from twopfl_flwr.messages import Plan, Round
from twopfl_flwr.methods.client import Client
from twopfl_flwr.methods.consistency import Consistency
from twopfl_flwr.methods.parts.pseudo_labels import accept


class FixMatch(Consistency):
    class Arguments(Consistency.Arguments):
        threshold: Fraction = 0.95  # τ
        strength: Amount = 1.0  # Of the strong augmentation.

    arguments: Arguments

    def plan(self, round: Round) -> Plan:
        plan = super().plan(round)
        if not plan.unlabelled:
            return plan
        return plan.but(thresholds=[self.arguments.threshold] * self.federation.classes)

    def views(self, client: Client, positions: Integers) -> Batch:
        probabilities = client.infer(client.teacher, client.view(positions))
        labels = accept(probabilities, client.plan.thresholds or [])
        client.report_pseudo_labels(labels, positions)
        return {"student": client.view(positions, self.arguments.strength), "labels": labels}

    def unlabelled_loss(self, logits: Batch, batch: Batch) -> Tensor:
        strong, labels = logits["student"], batch["labels"]
        return F.cross_entropy(strong, labels, ignore_index=UNLABELLED, reduction="none").mean()
