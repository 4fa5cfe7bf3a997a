"""What the Strategy reports as it goes."""

from typing import Protocol

from pydantic import BaseModel

from twopfl_flwr.messages import Weights
from twopfl_flwr.outcomes import PhaseRecord, RoundRecord
from twopfl_flwr.strategy.anchors import Anchors
from twopfl_flwr.strategy.steering import Course
from twopfl_flwr.strategy.tally import Tally


class Progress(BaseModel):
    """All that the Strategy carries from one round to the next, but for the weights."""

    course: Course
    anchors: Anchors = {}
    bias: list[float] | None = None  # From true labels.
    shift: list[float] | None = None  # From unmixing. The model's class bias is their sum.
    last_round: RoundRecord | None = None


class Observer(Protocol):
    has_test_set: bool  # If not, the clients score each model.

    def round_ended(self, record: RoundRecord, weights: Weights) -> None:
        """Called once the next round has been sent, so work done here keeps no client waiting."""

    def exchange_ended(self, tally: Tally, phase: PhaseRecord | None) -> None:
        """Called with the reports on that round's model and, if it closed a phase, the record."""

    def progressed(self, weights: Weights) -> None:
        """Called when a round's updates have been averaged, and `Progress` is fit to save."""
