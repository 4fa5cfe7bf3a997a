"""All that the server carries from one round to the next, but for the weights."""

from collections.abc import Collection
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, JsonValue

from twopfl_flwr.config.schema import Scale
from twopfl_flwr.data.scales import ModelScales
from twopfl_flwr.evaluation.decision import Decision
from twopfl_flwr.learning.model_file import Usage
from twopfl_flwr.messages import FAMILIARITY, Federation, Profile
from twopfl_flwr.outcomes import PhaseResult, RoundRecord
from twopfl_flwr.strategy.schedule import EarlyStopping


class Progress(BaseModel):
    method: dict[str, JsonValue] = {}  # Its state.
    memory: dict[str, Any] = Field(
        default={}, exclude=True
    )  # Its arrays, which are saved as tensors.
    stopping: EarlyStopping = EarlyStopping()
    thresholds: list[float] | None = None  # The last that were used.
    losses: list[list[float]] | None = (
        None  # By temperature, before held-out labels were trained on.
    )
    phase_began: int = 1  # The first round of the current phase.
    last_round: RoundRecord | None = None
    few_contributors: list[int] = []  # The rounds in which masks hid little.


class Ledger(BaseModel):
    """What the result adds up over the rounds."""

    phases: list[PhaseResult] = []
    images_trained: int = 0
    seconds: float = 0
    timing: dict[str, float] = {}


class RunState(BaseModel):
    name: str  # Under which sites keep the final model.
    classes: tuple[str, ...]
    shape: tuple[int, int, int]
    sites: dict[str, Profile]
    progress: Progress = Progress()
    ledger: Ledger = Ledger()
    fingerprint: int | None = None  # Of the server's data.
    common_scale: Scale | None = None
    backbone: str | None = None  # The hash of a frozen backbone's weights.
    reference: dict[str, Any] = Field(default={}, exclude=True)  # It is saved as tensors.
    expected_temperature: float = 1  # That of the model of `init`, which may be gone by the end.
    decision: Decision = Decision()  # Of the final model.
    # The sums over the sites, where each hides its own. One that joins late is not in them.
    counts: Federation | None = None
    repeats: int = 0
    format_1: bool = False  # It began in that format, and keeps to its splits and its scaling.

    @property
    def rounds(self) -> int:
        return self.progress.last_round.round if self.progress.last_round else 0

    @property
    def is_trained(self) -> bool:
        last = self.progress.last_round
        return last is not None and last.round == last.rounds

    @property
    def all_counts(self) -> Federation:
        return self.counts or sum_of(self.sites.values(), len(self.classes))

    @property
    def usage(self) -> Usage:
        return Usage(self.decision, self.reference.get(FAMILIARITY))

    @property
    def scales(self) -> ModelScales:
        own = {name: site.scale for name, site in sorted(self.sites.items()) if site.scale}
        return ModelScales.of(own, self.common_scale, per_image=self.format_1)


def sum_of(clients: Collection[Profile], classes: int) -> Federation:
    labels = np.sum([[0] * classes, *(client.labels_by_class for client in clients)], 0)
    return Federation(
        labels_by_class=labels.tolist(), unlabelled=sum(c.unlabelled for c in clients)
    )
