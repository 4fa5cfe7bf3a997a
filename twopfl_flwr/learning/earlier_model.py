"""init=RUN: a run starts from an earlier model's weights. Classes are matched by name."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from twopfl_flwr.config import saved
from twopfl_flwr.config.schema import Settings
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.host import user_path
from twopfl_flwr.layout import CONFIG
from twopfl_flwr.learning import model_file
from twopfl_flwr.learning.models import ModelSpec
from twopfl_flwr.learning.network import Network
from twopfl_flwr.names import canonical

log = logging.getLogger(__name__)


def path_of(settings: Settings) -> Path:
    return model_file.locate(user_path(str(settings.init)))


def about(settings: Settings) -> model_file.About:
    return model_file.read_about(path_of(settings))


def check(settings: Settings, earlier: model_file.About, has_validation: bool) -> None:
    """Refuses to score it, or to set an operating point, on images that it has trained on."""
    if settings.operating_point.positive and not has_validation:
        raise TwopflError(
            f"{settings.init} has trained on the held-out labels, so they cannot set an operating "
            "point. Add a val folder, or leave out init."
        )
    split, before = model_file.split_of(settings), earlier.split
    if earlier.format == 1 and (config := path_of(settings).with_name(CONFIG)).exists():
        before = model_file.split_of(saved.read(config))
    if split is None or before in (None, split):
        return
    if before == "private":
        raise TwopflError(
            f"{settings.init} was split for differential privacy, so its sites would be scored on "
            "images that it trained on. Leave out init, or score it with `twopfl evaluate`."
        )
    raise TwopflError(
        f"Set recipe.hold_out={before}, to score on what {settings.init} did not train on."
    )


def load_into(network: Network, classes: Sequence[str], path: Path) -> None:
    """What the earlier model has no weights for, such as a new class, stays as it is."""
    about, earlier = model_file.read_tensors(path)
    before = {canonical(name): row for row, name in enumerate(about.classes)}
    kept = {row: before[key] for row, key in enumerate(map(canonical, classes)) if key in before}
    axes = _class_axes(network.spec)
    for name, tensor in network.model.state_dict().items():
        source = earlier.get(name, torch.empty(0)).to(tensor)
        if name in axes and source.ndim == tensor.ndim:
            tensor, rows = tensor.movedim(axes[name], 0), source.movedim(axes[name], 0)
            if rows.shape == (len(before), *tensor.shape[1:]):
                source = tensor.clone()
                source[list(kept)] = rows[list(kept.values())]
        if source.shape != tensor.shape:
            raise TwopflError(
                f"The model in {path} does not fit this run's, at {name}. Leave out "
                "dataset.size and dataset.channels, so that they follow it."
            )
        tensor.copy_(source)
    new = [name for row, name in enumerate(classes) if row not in kept]
    log.info("Starting from %s%s", path, f", with new classes: {listing(new)}" if new else "")


def _class_axes(spec: ModelSpec) -> dict[str, int]:
    """Of the tensors with an entry for each class, found by building the model with one more."""
    own, wider = (replace(spec, classes=spec.classes + n).build().state_dict() for n in (0, 1))
    return {
        name: axis
        for name, tensor in own.items()
        for axis, length in enumerate(tensor.shape)
        if wider[name].shape[axis] == length + 1
    }
