"""model.safetensors: a state dict, with what it takes to build the model in its metadata."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import safetensors.torch
import torch
from pydantic import Field
from safetensors import SafetensorError, safe_open

from twopfl_flwr.adaptation.stored import Adaptation
from twopfl_flwr.config.schema import MAX_CLASSES, Frozen, Model, PositiveCount, Settings
from twopfl_flwr.data.scales import ModelScales
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.evaluation.decision import Decision
from twopfl_flwr.layout import MODEL
from twopfl_flwr.learning.models import ModelSpec
from twopfl_flwr.learning.network import Network
from twopfl_flwr.statistics import Statistics
from twopfl_flwr.storage import checksum

FORMAT = 2
_FAMILIARITY = "familiarity."
Side = Annotated[PositiveCount, Field(le=16_384)]
# How sites set aside the labels to score on: by recipe.hold_out, or for differential privacy.
Split = float | Literal["private"] | None


def split_of(settings: Settings) -> Split:
    if settings.dataset.source != "sites":
        return None
    return "private" if settings.is_private else settings.recipe.hold_out


class About(Frozen):
    format: Annotated[int, Field(le=FORMAT)]
    model: Model
    shape: tuple[Side, Side, Annotated[PositiveCount, Field(le=3)]]
    classes: Annotated[tuple[str, ...], Field(min_length=2, max_length=MAX_CLASSES)]
    scales: ModelScales = ModelScales()
    adaptations: dict[str, Adaptation] = Field(default={})  # By site, in that site's copy.
    decision: Decision = Decision()
    split: Split = None
    checksum: str | None = None  # Of the tensors and of how to apply them. Format 1 has none.


class Usage(NamedTuple):
    """What turns the network's outputs into a prediction."""

    decision: Decision
    familiarity: Statistics | None  # The arrays of evaluation/familiarity.py.


def serialise(
    network: Network,
    classes: Sequence[str],
    scales: ModelScales,
    usage: Usage,
    settings: Settings,
    adaptations: dict[str, Adaptation] | None = None,
) -> bytes:
    """The whole model, with a frozen backbone too, so that using it needs no download."""
    spec, state = network.spec, network.whole_state()
    about = About(
        format=FORMAT,
        model=spec.model,
        shape=spec.shape,
        classes=tuple(classes),
        scales=scales,
        adaptations=adaptations or {},
        decision=usage.decision,
        split=split_of(settings),
    )
    for name, array in (usage.familiarity or {}).items():
        state[_FAMILIARITY + name] = torch.tensor(array, dtype=torch.float32)
    tensors = {name: tensor.cpu().clone().contiguous() for name, tensor in state.items()}
    for name, tensor in tensors.items():
        if name.endswith("num_batches_tracked"):
            tensor.zero_()  # It counts this process's steps, so would differ between sites.
    about = about.but(checksum=_checksum(about, tensors))
    # One key, because safetensors writes several in random order, and equal models would differ.
    return safetensors.torch.save(tensors, {"twopfl": about.model_dump_json(exclude_defaults=True)})


def read(path: Path, device: torch.device) -> tuple[Network, About, Usage]:
    about, tensors = read_tensors(path)
    usage = take_usage(about, tensors)
    network = Network(ModelSpec(about.model, about.shape, len(about.classes)), device)
    try:
        network.model.load_state_dict(tensors)
    except RuntimeError as error:
        raise TwopflError(
            f"The weights in {path} do not fit its network. If that is your own, restore its code."
        ) from error
    return network, about, usage


def take_usage(about: About, tensors: dict[str, torch.Tensor]) -> Usage:
    """Leaves only the state dict in `tensors`."""
    names = [name for name in tensors if name.startswith(_FAMILIARITY)]
    arrays = {name.removeprefix(_FAMILIARITY): tensors.pop(name).double().numpy() for name in names}
    return Usage(about.decision, arrays or None)


def is_whole(path: Path) -> bool:
    try:
        read_tensors(path)
    except TwopflError:
        return False
    return True


def locate(run: Path) -> Path:
    return run / MODEL if run.is_dir() else run


def read_about(path: Path) -> About:
    """Without reading the weights, and so unchecked."""
    with _explained(path), safe_open(path, "pt") as file:
        return About.model_validate_json(file.metadata()["twopfl"])


def read_tensors(path: Path) -> tuple[About, dict[str, torch.Tensor]]:
    about = read_about(path)
    with _explained(path):
        tensors = safetensors.torch.load_file(path)
        if about.format == 1:
            return about.but(scales=ModelScales(per_image=True)), tensors
        if about.checksum != _checksum(about, tensors):
            raise ValueError
    return about, tensors


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise TwopflError(
            f"There is no model {path}. Give the folder of a finished run."
        ) from error
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise TwopflError(
            f"{path} is damaged, is not a twopfl model, or is from a newer release. "
            "Copy it again, give its run's folder, or upgrade twopfl."
        ) from error


def _checksum(about: About, tensors: dict[str, torch.Tensor]) -> str:
    adapted = [(site, own.model_dump()) for site, own in about.adaptations.items()]
    decided = about.decision.model_dump(exclude_defaults=True).values()
    facts = json.dumps([about.shape, about.classes, sorted(tensors), *adapted, *decided]).encode()
    values = (tensors[name].reshape(-1).view(torch.uint8).numpy() for name in sorted(tensors))
    return checksum([facts, *values])
