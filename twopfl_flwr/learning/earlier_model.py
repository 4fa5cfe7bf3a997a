"""init=RUN: a run starts from an earlier model's weights. Classes are matched by name."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.learning import model_file
from twopfl_flwr.learning.models import ModelSpec
from twopfl_flwr.learning.network import Network
from twopfl_flwr.names import canonical

log = logging.getLogger(__name__)


def load_into(network: Network, classes: Sequence[str], path: Path) -> None:
    """What the earlier model has no weights for, such as a new class, stays as it is."""
    about, earlier = model_file.read_tensors(path)
    before = {canonical(name): row for row, name in enumerate(about.classes)}
    kept = {row: before[key] for row, key in enumerate(map(canonical, classes)) if key in before}
    by_class = _by_class(network.spec)
    for name, tensor in network.model.state_dict().items():
        start = int(name in by_class)
        if name not in earlier or earlier[name].shape[start:] != tensor.shape[start:]:
            raise TwopflError(
                f"The model in {path} does not fit this run's, at {name}. Leave out model, "
                "dataset.size and dataset.channels, so that they follow it."
            )
        if start:
            tensor[list(kept)] = earlier[name][list(kept.values())].to(tensor)
        else:
            tensor.copy_(earlier[name])
    new = [name for row, name in enumerate(classes) if row not in kept]
    log.info("Starting from %s%s", path, f", with new classes: {listing(new)}" if new else "")


def _by_class(spec: ModelSpec) -> set[str]:
    """The tensors that have a row for each class, found by building the model with one more."""
    with torch.no_grad():
        own, wider = (replace(spec, classes=spec.classes + n).build().state_dict() for n in (0, 1))
    return {name for name, tensor in own.items() if tensor.shape[:1] != wider[name].shape[:1]}
