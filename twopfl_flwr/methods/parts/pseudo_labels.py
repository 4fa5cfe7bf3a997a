"""From a model's outputs to pseudo-labels."""

from torch import Tensor

from twopfl_flwr.config.schema import Labelling
from twopfl_flwr.data.images import UNLABELLED
from twopfl_flwr.methods.parts.alignment import align, estimate_totals
from twopfl_flwr.methods.parts.propagation import propagate
from twopfl_flwr.statistics import Floats


def refine(
    logits: Tensor, features: Tensor, settings: Labelling, class_totals: Floats | None = None
) -> Tensor:
    """Class probabilities for all of a client's unlabelled images, which inform each other."""
    probabilities = logits.softmax(1)
    if class_totals is None and settings.align:
        class_totals = estimate_totals(probabilities)
    if class_totals is not None:
        probabilities = align(probabilities, logits.new_tensor(class_totals))
    return propagate(probabilities, features, settings.neighbours)


def accept(probabilities: Tensor, thresholds: list[float]) -> Tensor:
    """Each image's predicted class, or -1 if its confidence is below that class's threshold."""
    confidence, predicted = probabilities.max(1)
    return predicted.where(confidence >= confidence.new_tensor(thresholds)[predicted], UNLABELLED)
