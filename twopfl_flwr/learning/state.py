"""Saves and restores the state that a model's forward pass can change."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from twopfl_flwr.errors import TwopflError, listing


class Snapshot:
    """A model's attributes and tensors as they are now. The values of `skipped` are left out."""

    def __init__(self, model: nn.Module, skipped: Collection[Tensor] = ()) -> None:
        self._containers = [(held, held.copy()) for held in _containers(model)]
        found = {id(tensor): tensor for tensor in _tensors(model)}
        self._storage = [(tensor, tensor.data) for tensor in found.values()]
        left_out = set(map(id, skipped))
        self._values = [
            (data, data.clone())
            for tensor, data in self._storage
            # Neither a sparse nor an expanded tensor can be written in place.
            if id(tensor) not in left_out and data.layout == torch.strided and all(data.stride())
        ]

    def restore(self) -> None:
        for held, content in self._containers:
            held.clear()
            (held.extend if isinstance(held, list) else held.update)(content)
        for tensor, data in self._storage:
            tensor.data = data
        for data, values in self._values:
            data.copy_(values)


class Bindings:
    """Remembers a state dict's tensors, since `self.x = …` in a forward pass replaces them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._bound = {name: (t, t.data) for name, t in model.state_dict(keep_vars=True).items()}

    def rebind(self) -> None:
        """Copy each replacement into the tensor that it replaced, and put that back."""
        state = self._model.state_dict(keep_vars=True)
        if changed := state.keys() ^ self._bound.keys():
            raise TwopflError(
                f"The model adds or removes {listing(sorted(changed))} while it trains, so the "
                "clients' models cannot be averaged. Register a tensor for each in __init__."
            )
        for name, (tensor, data) in self._bound.items():
            found = state[name]
            if found is tensor and found.data_ptr() == data.data_ptr():
                continue
            if found.numel() != data.numel() or not torch.can_cast(found.dtype, data.dtype):
                raise TwopflError(
                    f"The model turns {name} from {_kind(data)} into {_kind(found)} while it "
                    "trains. Register it in __init__ with the shape and type that it will have."
                )
            tensor.data = data.copy_(found.detach().reshape(data.shape))
            owner, _, attribute = name.rpartition(".")
            setattr(self._model.get_submodule(owner), attribute, tensor)


def _kind(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}"


def _containers(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        yield vars(module)
        yield from (held for held in vars(module).values() if isinstance(held, dict | list | set))


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    yield from model.parameters()
    yield from model.buffers()
    for module in model.modules():
        yield from (value for value in vars(module).values() if isinstance(value, Tensor))
