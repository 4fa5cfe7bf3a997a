"""checkpoint.safetensors: the weights after a round, and all else that the next one needs."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from twopfl_flwr.client.memory import contiguous
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.messages import Weights
from twopfl_flwr.storage import checksum
from twopfl_flwr.strategy.state import RunState

FORMAT = 2
_MEMORY, _REFERENCE = "memory.", "reference."


def serialise(state: RunState, weights: Weights) -> bytes:
    tensors = {"weights": weights, "state": np.frombuffer(state.model_dump_json().encode(), "u1")}
    arrays = {_MEMORY + name: array for name, array in state.progress.memory.items()}
    for subject, totals in state.reference.items():
        arrays |= {f"{_REFERENCE}{subject}.{name}": array for name, array in totals.items()}
    tensors |= contiguous(dict(sorted(arrays.items())))
    about = {"format": str(FORMAT), "checksum": checksum(tensors.values())}
    return safetensors.numpy.save(tensors, about)


def read(path: Path) -> tuple[RunState, Weights]:
    try:
        with safe_open(path, "numpy") as file:
            if (version := int(file.metadata()["format"])) > FORMAT:
                raise TwopflError(f"{path} is in format {version}. Upgrade twopfl to resume it.")
            names = sorted(set(file.keys()) - {"weights", "state"})
            tensors = {name: file.get_tensor(name) for name in ("weights", "state", *names)}
            if version > 1 and file.metadata()["checksum"] != checksum(tensors.values()):
                raise ValueError
        fields = json.loads(tensors["state"].tobytes())
        state = RunState.model_validate(_from_format_1(fields) if version == 1 else fields)
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise TwopflError(
            f"{path} is damaged. Restore it, or start a new run in another out=."
        ) from error
    for name in names:
        if name.startswith(_MEMORY):
            state.progress.memory[name.removeprefix(_MEMORY)] = tensors[name]
        else:
            _, subject, total = name.split(".")
            state.reference.setdefault(subject, {})[total] = tensors[name]
    return state, tensors["weights"]


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """The unmixing shift is dropped, and the sites estimate their class totals again."""
    old, course = fields["progress"], fields["progress"]["course"]
    thresholds = course["phi"] and course["phi"]["by_class"]
    harms = bool(course["backed_off_after"]) + bool(course["stopped_after"])
    progress = {
        "method": {"class_bias": old["bias"], "thresholds": thresholds, "harms": harms},
        "stopping": course["watch"] | {"ended_after": course["stages_ended_after"]},
        "thresholds": thresholds,
        "phase_began": 1 + sum(phase["rounds"] for phase in fields["ledger"]["phases"]),
        "last_round": old["last_round"],
    }
    return fields | {"progress": progress, "format_1": True}
