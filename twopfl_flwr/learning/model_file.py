"""model.safetensors: a state dict, with what it takes to build the model in its metadata."""

import json
from collections.abc import Sequence

import safetensors.torch

from twopfl_flwr.learning.network import Network

FORMAT = 1


def serialise(network: Network, classes: Sequence[str]) -> bytes:
    blueprint = network.blueprint
    about = {
        "format": FORMAT,
        "model": blueprint.name,
        "shape": blueprint.shape,
        "classes": classes,
    }
    tensors = {
        name: tensor.cpu().clone().contiguous()
        for name, tensor in network.model.state_dict().items()
    }
    # One key, because safetensors writes several in random order, and equal models would differ.
    return safetensors.torch.save(tensors, {"twopfl": json.dumps(about)})
