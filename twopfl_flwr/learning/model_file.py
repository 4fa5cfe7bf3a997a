"""model.safetensors: a state dict, with what it takes to build the model in its metadata."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import safetensors.torch
import torch
from pydantic import Field
from safetensors import SafetensorError, safe_open

from twopfl_flwr.config.schema import MAX_CLASSES, Frozen, Model, PositiveCount
from twopfl_flwr.data.scales import ModelScales
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.learning.models import ModelSpec
from twopfl_flwr.learning.network import Network
from twopfl_flwr.storage import checksum

FORMAT = 2
Side = Annotated[PositiveCount, Field(le=16_384)]


class About(Frozen):
    format: Annotated[int, Field(le=FORMAT)]
    model: Model
    shape: tuple[Side, Side, Annotated[PositiveCount, Field(le=3)]]
    classes: Annotated[tuple[str, ...], Field(min_length=2, max_length=MAX_CLASSES)]
    scales: ModelScales = ModelScales()
    checksum: str | None = None  # Of the shape, the classes and the tensors. Format 1 has none.


def serialise(network: Network, classes: Sequence[str], scales: ModelScales) -> bytes:
    """The whole model, with a frozen backbone too, so that using it needs no download."""
    spec, state = network.spec, network.model.state_dict()
    if spec.features:
        state = replace(spec, features=None).build(pretrained=True).state_dict() | state
    about = About(
        format=FORMAT,
        model=spec.model,
        shape=spec.shape,
        classes=tuple(classes),
        scales=scales,
    )
    tensors = {name: tensor.cpu().clone().contiguous() for name, tensor in state.items()}
    for name, tensor in tensors.items():
        if name.endswith("num_batches_tracked"):
            tensor.zero_()  # It counts this process's steps, so would differ between sites.
    about = about.but(checksum=_checksum(about, tensors))
    # One key, because safetensors writes several in random order, and equal models would differ.
    return safetensors.torch.save(tensors, {"twopfl": about.model_dump_json(exclude_defaults=True)})


def read(path: Path, device: torch.device) -> tuple[Network, About]:
    about, tensors = _read_whole(path)
    network = Network(ModelSpec(about.model, about.shape, len(about.classes)), device)
    try:
        network.model.load_state_dict(tensors)
    except RuntimeError as error:
        raise TwopflError(
            f"The weights in {path} do not fit its network. If that is your own, restore its code."
        ) from error
    return network, about


def is_whole(path: Path) -> bool:
    try:
        _read_whole(path)
    except TwopflError:
        return False
    return True


def _read_whole(path: Path) -> tuple[About, dict[str, torch.Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            about = About.model_validate_json(file.metadata()["twopfl"])
        tensors = safetensors.torch.load_file(path)
        if about.format == 1:
            return about.but(scales=ModelScales(per_image=True)), tensors
        if about.checksum != _checksum(about, tensors):
            raise ValueError
    except FileNotFoundError as error:
        raise TwopflError(
            f"There is no model {path}. Give the folder of a finished run."
        ) from error
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise TwopflError(
            f"{path} is damaged, is not a twopfl model, or is from a newer release. "
            "Copy it again, give its run's folder, or upgrade twopfl."
        ) from error
    return about, tensors


def _checksum(about: About, tensors: dict[str, torch.Tensor]) -> str:
    facts = json.dumps([about.shape, about.classes, sorted(tensors)]).encode()
    values = (tensors[name].reshape(-1).view(torch.uint8).numpy() for name in sorted(tensors))
    return checksum([facts, *values])
