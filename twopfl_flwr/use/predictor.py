"""All that lies before and after the network in a prediction. ONNX files hold it too."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from twopfl_flwr.adaptation.levels import LEVELS, table
from twopfl_flwr.adaptation.stored import Adaptation
from twopfl_flwr.evaluation.decision import position
from twopfl_flwr.evaluation.familiarity import Familiarity, is_blank
from twopfl_flwr.learning.model_file import Usage
from twopfl_flwr.learning.models import ModelSpec


class Predictor(nn.Module):
    def __init__(
        self, spec: ModelSpec, classes: Sequence[str], usage: Usage, adaptation: Adaptation
    ) -> None:
        super().__init__()
        self.familiarity = Familiarity.of(spec, usage.familiarity)
        self._decision, self._classes = usage.decision, classes
        self._bias = torch.tensor(adaptation.bias or [0.0] * len(classes))
        self._table = torch.from_numpy(table(adaptation.levels)) if adaptation.levels else None

    def adapt(self, pixels: Tensor) -> Tensor:
        """They are uint8, and shaped (n, height, width, channels)."""
        if self._table is None:
            return pixels
        return self._table.flatten()[pixels.long() + LEVELS * torch.arange(len(self._table))]

    def margins(self, logits: Tensor) -> Tensor:
        """How far each image's logits are from giving another label."""
        decision, logits = self._decision, logits + self._bias
        if decision.positive is not None and decision.threshold is not None:
            offset = torch.tensor(decision.threshold).logit() * decision.temperature
            logits[:, position(decision.positive, self._classes)] -= offset
        best = logits.topk(2).values
        return best[:, 0] - best[:, 1]

    def forward(self, pixels: Tensor, logits: Tensor, features: Tensor) -> tuple[Tensor, ...]:
        """The probabilities, whether each image is unfamiliar, and its class."""
        decision, unfamiliar = self._decision, is_blank(pixels)
        probabilities = ((logits + self._bias) / decision.temperature).softmax(1)
        if self.familiarity:
            unfamiliar = unfamiliar | self.familiarity(features)
        if decision.positive is None or decision.threshold is None:
            return probabilities, unfamiliar, probabilities.argmax(1)
        column = position(decision.positive, self._classes)
        is_positive = probabilities[:, column] >= decision.threshold
        return probabilities, unfamiliar, torch.where(is_positive, column, 1 - column)
