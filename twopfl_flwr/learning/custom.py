"""A user's own nn.Module, named by model.target."""

import importlib
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from twopfl_flwr.config.schema import Model
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.learning.randomness import seeded
from twopfl_flwr.learning.state import Snapshot


def build(settings: Model, shape: tuple[int, int, int], classes: int) -> nn.Module:
    """Its constructor is given those facts about the data that it names."""
    kind, (height, width, channels) = find_class(str(settings.target), nn.Module), shape
    facts = {"image_size": (height, width)}
    counts = {
        "channels": channels,
        "in_channels": channels,
        "classes": classes,
        "num_classes": classes,
    }
    wanted = inspect.signature(kind).parameters
    given = {name: value for name, value in (facts | counts).items() if name in wanted}
    try:
        model = kind(**(given | settings.arguments))
        with torch.no_grad():
            # This pass also gives lazy layers their weights.
            outputs = [model.eval()(torch.zeros(2, channels, height, width))]
            built = Snapshot(model)
            outputs.append(model.train()(torch.rand(2, channels, height, width)))
            built.restore()
    except Exception as error:  # It is the user's code.
        raise TwopflError(
            f"{settings.target} fails on images of shape {(channels, height, width)}: {error}. "
            "Fix it, or set model.arguments."
        ) from error
    for logits in map(logits_in, outputs):
        if not isinstance(logits, Tensor):
            raise TwopflError(
                f"{settings.target} returns a {type(logits).__name__}. Return the logits: alone, "
                "first in a tuple, or under the key 'logits'."
            )
        if (found := tuple(logits.shape)) != (2, classes):
            raise TwopflError(
                f"{settings.target} gives two images logits of shape {found}, not {(2, classes)}. "
                "Have its constructor take `classes`, and return the logits alone or first."
            )
    return model


def logits_in(output: Any) -> Any:
    """Whatever a model returns beside its logits, such as an auxiliary head's, is ignored."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return output[0] if isinstance(output, tuple | list) and output else output


def find_class[T](target: str, base: type[T]) -> type[T]:
    module, _, name = target.rpartition(".")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        # Only the first use imports it, so what it draws or seeds must not reach the weights.
        with seeded(0):
            kind = getattr(importlib.import_module(module), name)
    except Exception as error:  # It is the user's code.
        raise TwopflError(
            f"Cannot import {target} ({error}). Put its file in the current folder, or install it."
        ) from error
    # A model file or a message names its target, and must not be able to call just anything.
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise TwopflError(f"{target} is not a subclass of {base.__name__}. Name one that is.")
    return kind
