"""Inference of a frozen backbone on a CPU: a batch a core, on weights packed once for oneDNN.

PyTorch packs them again for each product in bfloat16, and in float32 uses MKL, which leaves out
AVX-512 on AMD's processors. int8 is little faster, and moves the features ten times as far.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from twopfl_flwr.data.images import Integers
from twopfl_flwr.host import cores
from twopfl_flwr.learning.cancellation import stop_if_cancelled
from twopfl_flwr.learning.devices import has_bfloat16, prepare_thread
from twopfl_flwr.learning.pretrained import Transformer


class _Packed(nn.Module):
    """A linear layer, and any GELU that follows it. Inductor emits the same operations."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype, gelu: bool) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach().to(dtype))
        self._bias = None if layer.bias is None else layer.bias.detach().to(dtype)
        self._then = ("gelu", (), "none") if gelu else ("none", (), "")

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows.to(self._weight.dtype)
        out: Tensor = torch.ops.mkldnn._linear_pointwise(
            rows, self._weight, self._bias, *self._then
        )
        return out


def packed[M: nn.Module](model: M, bfloat16: bool) -> M:
    """For inference. Only the products in a transformer's blocks are in `bfloat16`."""
    from timm.layers.mlp import Mlp

    if not has_bfloat16(torch.device("cpu")):  # On older processors, MKL is the faster.
        return model.eval()
    model, dtype = deepcopy(model), torch.bfloat16 if bfloat16 else torch.float32
    for transformer in (part for part in model.modules() if isinstance(part, Transformer)):
        for parent in list(transformer.network.blocks.modules()):
            has_gelu = type(parent) is Mlp and type(parent.act) is nn.GELU
            for name, layer in list(parent.named_children()):
                if type(layer) is nn.Linear:
                    setattr(parent, name, _Packed(layer, dtype, has_gelu and name == "fc1"))
            if has_gelu:
                parent.act = nn.Identity()
    return model.eval()


def in_batches(
    compute: Callable[[Integers], Tensor], items: Integers, size: int, device: torch.device
) -> Iterator[Tensor]:
    """`compute` gives a row for each item. A row does not depend on the others, or on the cores."""
    caller = copy_context()

    @torch.no_grad()
    def one(start: int) -> Tensor:
        caller.copy().run(stop_if_cancelled)
        own = items[start : start + size]
        # Rounding depends on a batch's size, and on the number of threads that share it.
        return compute(np.resize(own, size))[: len(own)].float().cpu()

    workers = cores() if device.type == "cpu" else 1
    pool = ThreadPoolExecutor(workers, initializer=prepare_thread, initargs=(1,))
    try:
        yield from pool.map(one, range(0, len(items), size))
    finally:
        pool.shutdown(cancel_futures=True)
