"""Stand-ins for torch.cuda, under which the CPU's memory and generator play the GPU's."""

import pickle
import random
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from twopfl_flwr.learning.network import Network


class Graph(TorchDispatchMode):
    """Like CUDA's, it repeats the same operations on the same memory, without any Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "Capture spoilt"
        output = operation(*arguments, **(options or {}))
        self.calls.append((operation, arguments, options or {}, output))
        return output

    @torch.no_grad()
    def replay(self):
        for operation, arguments, options, output in self.calls:
            results = tree_leaves(operation(*arguments, **options))
            for kept, new in zip(tree_leaves(output), results, strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


class NoWaiting(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        return operation(*arguments, **(options or {}))


def stand_in(monkeypatch, free_gib=(80,), worker_gib=1):
    """GPUs with this much free memory, on which every model takes `worker_gib`."""
    reserved, modes = [0] * len(free_gib), ExitStack()

    def network(spec, device):
        reserved[device.index] += worker_gib * 2**30
        return Network(spec, torch.device("cpu"))

    @contextmanager
    def capture(graph, stream, capture_error_mode):
        with graph:
            yield

    for name, replacement in {
        "CUDAGraph": Graph,
        "graph": capture,
        "Stream": lambda device: SimpleNamespace(device=device),
        "current_stream": lambda: None,
        "stream": nullcontext,
        "device": nullcontext,
        "manual_seed": torch.default_generator.manual_seed,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda on: modes.enter_context(NoWaiting()) if on else modes.close(),
        "empty_cache": lambda: None,
        "memory_allocated": lambda gpu: reserved[gpu.index],
        "memory_reserved": lambda gpu: reserved[gpu.index],
        "mem_get_info": lambda gpu: (free_gib[gpu.index] * 2**30 - reserved[gpu.index], None),
    }.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr("twopfl_flwr.learning.pool.Network", network)
    monkeypatch.setattr(
        "twopfl_flwr.learning.randomness._states",
        lambda: pickle.dumps((np.random.get_state(), random.getstate())),
    )
    return tuple(torch.device("cuda", index) for index in range(len(free_gib)))
