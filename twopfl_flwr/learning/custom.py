"""A user's own nn.Module, named by model.target."""

import importlib
import inspect
import sys
from pathlib import Path

import torch
from torch import nn

from twopfl_flwr.config.schema import Model
from twopfl_flwr.errors import TwopflError


def build(settings: Model, shape: tuple[int, int, int], classes: int) -> nn.Module:
    """Its constructor is given those facts about the data that it names."""
    kind, (height, width, channels) = _find(str(settings.target)), shape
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
            found = tuple(model.eval()(torch.zeros(2, channels, height, width)).shape)
    except Exception as error:  # It is the user's code.
        raise TwopflError(
            f"{settings.target} fails on images of shape {(channels, height, width)}: {error}. "
            "Fix it, or set model.arguments."
        ) from error
    if found != (2, classes):
        raise TwopflError(
            f"{settings.target} gives two images logits of shape {found}, not {(2, classes)}. "
            "Have its constructor take `classes`."
        )
    return model


def _find(target: str) -> type[nn.Module]:
    module, _, name = target.rpartition(".")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        kind = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise TwopflError(
            f"Cannot import {target} ({error}). Put its file in the current folder, or install it."
        ) from error
    # A model file names its target, and must not be able to call just anything.
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise TwopflError(f"{target} is not a subclass of torch.nn.Module. Name one that is.")
    return kind
