"""A run's folder, and the files in it."""

import json
import secrets
import time
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from twopfl_flwr.config.schema import Settings, user_path
from twopfl_flwr.errors import TwopflError

CONFIG, ROUNDS, MODEL, RESULT = "config.yaml", "rounds.jsonl", "model.safetensors", "result.json"


def check_free(path: Path) -> None:
    try:
        taken = {entry.name for entry in path.iterdir()} & {CONFIG, ROUNDS, MODEL, RESULT}
    except FileNotFoundError:
        return
    except OSError as error:
        raise _unusable(path, error) from error
    if taken:
        raise TwopflError(f"{path} already holds a run. Choose another out=, or move that run.")


def _unusable(path: Path, error: OSError) -> TwopflError:
    return TwopflError(f"Cannot write a run to {path} ({error.strerror}). Choose another out=.")


def new_name(settings: Settings) -> str:
    """A folder name that sorts by time, and that jobs started together do not share."""
    stamp, tag = time.strftime("%Y%m%d-%H%M%S"), secrets.token_hex(2)
    return f"{stamp}-{settings.dataset.source}-{settings.method.name}-{tag}"


class RunFolder:
    def __init__(self, settings: Settings) -> None:
        """Claim `out`, or else a new folder in ./runs."""
        self.path = user_path(settings.out or f"runs/{new_name(settings)}").absolute()
        check_free(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # Created exclusively, so that of two jobs given one folder only one starts.
            with (self.path / CONFIG).open("x", encoding="utf-8") as file:
                OmegaConf.save(settings.model_dump(mode="json"), file)
        except OSError as error:
            raise _unusable(self.path, error) from error

    def add_round(self, record: dict[str, Any]) -> None:
        with (self.path / ROUNDS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def write(self, name: str, content: bytes) -> None:
        """The file appears whole or not at all."""
        partial = self.path / f"{name}.part"
        partial.write_bytes(content)
        partial.replace(self.path / name)
