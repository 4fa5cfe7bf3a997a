"""checkpoint.safetensors: the weights after a round, and all else that the next one needs."""

from pathlib import Path

import numpy as np
import safetensors.numpy
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from twopfl_flwr.errors import TwopflError
from twopfl_flwr.messages import Profile, Weights
from twopfl_flwr.outcomes import PhaseResult
from twopfl_flwr.strategy.records import Progress

FORMAT = 1


class Ledger(BaseModel):
    """What the result adds up over the rounds."""

    phases: list[PhaseResult] = []
    images_trained: int = 0
    seconds: float = 0
    timing: dict[str, float] = {}


class Checkpoint(BaseModel):
    name: str  # Under which sites keep the final model.
    classes: tuple[str, ...]
    shape: tuple[int, int, int]
    sites: dict[str, Profile]
    progress: Progress
    ledger: Ledger = Ledger()

    @property
    def rounds(self) -> int:
        return self.progress.last_round.round if self.progress.last_round else 0

    def serialise(self, weights: Weights) -> bytes:
        state = np.frombuffer(self.model_dump_json().encode(), np.uint8)
        return safetensors.numpy.save({"weights": weights, "state": state}, {"format": str(FORMAT)})


def read(path: Path) -> tuple[Checkpoint, Weights]:
    try:
        with safe_open(path, "numpy") as file:
            if (version := int(file.metadata()["format"])) > FORMAT:
                raise TwopflError(f"{path} is in format {version}. Upgrade twopfl to resume it.")
            state = Checkpoint.model_validate_json(file.get_tensor("state").tobytes())
            return state, file.get_tensor("weights")
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise TwopflError(
            f"{path} is damaged. Restore it, or start a new run in another out=."
        ) from error
