"""What the Strategy reports as it goes."""

from typing import Protocol

from twopfl_flwr.config.schema import Frozen
from twopfl_flwr.messages import Weights


class RoundRecord(Frozen):
    round: int
    rounds: int  # In the whole job, as planned so far.
    phase: str
    threshold: float | None
    class_thresholds: list[float] | None
    threshold_reason: str | None
    # These four describe the model that the round started from.
    held_out_accuracy: float | None
    ldr: float | None
    pseudo_label_ratio: float | None
    pseudo_label_accuracy: float | None
    clients: int
    images_trained: int
    bytes: int
    seconds: float


class PhaseRecord(Frozen):
    name: str
    rounds: int
    threshold: float | None
    ldr: float
    pseudo_label_ratio: float
    pseudo_label_accuracy: float | None


class Observer(Protocol):
    def round_ended(self, record: RoundRecord, weights: Weights) -> None:
        """Called once the next round has been sent, so work done here keeps no client waiting."""

    def clients_spent(self, seconds: dict[str, float]) -> None:
        """Called after every exchange, with the clients' time by activity."""

    def phase_ended(self, record: PhaseRecord) -> None:
        """Called after the phase's last round, and before any later one."""
