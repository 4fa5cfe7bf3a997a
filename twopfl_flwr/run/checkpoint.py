"""checkpoint.safetensors: the weights after a round, and all else that the next one needs."""

from pathlib import Path

import numpy as np
import safetensors.numpy
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from twopfl_flwr.config.schema import Scale
from twopfl_flwr.data.scales import ModelScales
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.messages import Profile, Weights
from twopfl_flwr.outcomes import PhaseResult
from twopfl_flwr.storage import checksum
from twopfl_flwr.strategy.records import Progress

FORMAT = 2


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
    fingerprint: int | None = None  # Of the server's data.
    common_scale: Scale | None = None
    format_1: bool = False  # It began in that format, and keeps to its splits and its scaling.

    @property
    def rounds(self) -> int:
        return self.progress.last_round.round if self.progress.last_round else 0

    @property
    def is_trained(self) -> bool:
        last = self.progress.last_round
        return last is not None and last.round == last.rounds

    @property
    def scales(self) -> ModelScales:
        own = {name: site.scale for name, site in sorted(self.sites.items()) if site.scale}
        return ModelScales.of(own, self.common_scale, per_image=self.format_1)

    def serialise(self, weights: Weights) -> bytes:
        state = np.frombuffer(self.model_dump_json().encode(), np.uint8)
        about = {"format": str(FORMAT), "checksum": checksum([weights, state])}
        return safetensors.numpy.save({"weights": weights, "state": state}, about)


def read(path: Path) -> tuple[Checkpoint, Weights]:
    try:
        with safe_open(path, "numpy") as file:
            if (version := int(file.metadata()["format"])) > FORMAT:
                raise TwopflError(f"{path} is in format {version}. Upgrade twopfl to resume it.")
            weights, content = file.get_tensor("weights"), file.get_tensor("state")
            if version > 1 and file.metadata()["checksum"] != checksum([weights, content]):
                raise ValueError
            state = Checkpoint.model_validate_json(content.tobytes())
            state.format_1 |= version == 1
            return state, weights
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise TwopflError(
            f"{path} is damaged. Restore it, or start a new run in another out=."
        ) from error
