"""Runs a trained model on pixels, as quickly as gives the labels of float32."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from twopfl_flwr.data.images import Images, Integers
from twopfl_flwr.learning import onednn
from twopfl_flwr.learning.devices import has_bfloat16
from twopfl_flwr.learning.models import Classifier
from twopfl_flwr.learning.network import Network, to_tensor
from twopfl_flwr.use.predictor import Predictor

_NEAR_TIE = 0.3  # In logits. bfloat16 moves the gap between two classes by about 0.05.


class Inference:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._is_packed = network.spec.model.name == "pretrained" and network.device.type == "cpu"

    def __call__(self, predictor: Predictor, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities, and whether each image is unfamiliar."""
        images = Images.of(predictor.adapt(pixels).numpy())
        if not self._is_packed:
            logits, features = (part.cpu() for part in self._network.infer(images))
        elif not has_bfloat16(self._network.device):
            logits, features = self._infer(self._exact, images)
        else:
            logits, features = self._infer(self._quick, images)
            if close := np.flatnonzero(predictor.margins(logits) < _NEAR_TIE).tolist():
                logits[close], features[close] = self._infer(self._exact, images[np.array(close)])
        probabilities, unfamiliar, _ = predictor(pixels, logits, features)
        return probabilities, unfamiliar

    @cached_property
    def _quick(self) -> Classifier:
        return onednn.packed(self._network.model, bfloat16=True)

    @cached_property
    def _exact(self) -> Classifier:
        return onednn.packed(self._network.model, bfloat16=False)

    def _infer(self, model: Classifier, images: Images) -> tuple[Tensor, Tensor]:
        device, classes = self._network.device, self._network.spec.classes

        def compute(batch: Integers) -> Tensor:
            return torch.cat(model.logits_and_features(to_tensor(images[batch], device)), 1)

        step = self._network.inference_batch
        rows = torch.cat(list(onednn.in_batches(compute, np.arange(len(images)), step, device)))
        return rows[:, :classes], rows[:, classes:]
