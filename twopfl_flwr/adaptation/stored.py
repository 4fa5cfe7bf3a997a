"""A site's adaptation, as its copy of the model carries it."""

from twopfl_flwr.adaptation.levels import Curve
from twopfl_flwr.config.schema import Frozen


class Adaptation(Frozen):
    levels: tuple[Curve, ...] | None = None  # For each channel, applied after resizing.
    bias: tuple[float, ...] | None = None  # Added to the logits.
