"""Nesterov momentum on one flat vector, with orthogonalised steps for the inner layers, and AdamW
for a transformer's tuned blocks.

torch.optim has two of these, but importing it costs every process two seconds.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from twopfl_flwr.config.schema import Optimiser
from twopfl_flwr.learning.network import Network, span

# Muon's Newton-Schulz polynomial (Jordan et al., 2024).
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 3
_SMALL = (128, 1152)  # Up to this size, a product costs a GPU little more than its launch.


class Momentum:
    def __init__(self, network: Network, settings: Optimiser) -> None:
        self._settings = settings
        parameters = network.parameters
        self._weights = network.flat[: span(parameters)]
        self.gradient = torch.zeros_like(self._weights)
        self.velocity = torch.zeros_like(self._weights)
        self._slots = list(zip(parameters, network.views(self.gradient), strict=True))
        matrices = []
        for _, view in self._slots:
            if view.ndim > 1 and len(view) > 1:
                columns = view[0].numel()
                matrices.append(view.as_strided((len(view), columns), (columns, 1)))
        model = network.spec.model
        inner = matrices[1:-1] if settings.orthogonal_rate and not model.frozen else []
        self._stacks = _stacks(inner) if self._weights.is_cuda else []
        self._inner = [] if self._stacks else inner
        # The blocks' parameters come before the head's.
        self._blocks = span(list(network.model.body.parameters())) if model.tuned_blocks else 0
        self._adamw = AdamW(self._weights[: self._blocks], model.block_rate or 0)

    def reset(self) -> None:
        for state in (self.gradient, self.velocity, *self._adamw.state):
            state.zero_()
        for parameter, _ in self._slots:
            parameter.grad = None  # An interrupted step may have left one.

    @torch.no_grad()
    def step(self, rate: Tensor) -> None:
        """Apply the gradients, then clear them. The update is computed in `gradient`."""
        self._gather()
        settings, step = self._settings, self.gradient
        step.mul_((settings.clip / step.norm()).clamp_(max=1))
        weights, velocity = self._weights, self.velocity
        if blocks := self._blocks:
            self._adamw.step(step[:blocks], rate)
            step, weights, velocity = step[blocks:], weights[blocks:], velocity[blocks:]
        torch.add(step, velocity, alpha=settings.momentum, out=velocity)
        step.add_(velocity, alpha=settings.momentum)
        for matrix in self._inner:
            torch.mul(orthogonalise(matrix), settings.orthogonal_rate, out=matrix)
        for stack in self._stacks:
            stack.orthogonalise(settings.orthogonal_rate)
        step.add_(weights, alpha=settings.weight_decay)
        weights.addcmul_(step, rate, value=-1)
        self.gradient.zero_()

    def _gather(self) -> None:
        """In one kernel on a GPU. Autograd would launch one for each parameter."""
        views, gradients = [], []
        for parameter, view in self._slots:
            if parameter.grad is not None:
                views.append(view)
                gradients.append(parameter.grad)
                parameter.grad = None
        if views:
            torch._foreach_add_(views, gradients)


class Stack:
    """Matrices that a GPU orthogonalises together. Padding with zeros changes none of them."""

    def __init__(self, matrices: Sequence[Tensor]) -> None:
        self._matrices = [m if len(m) <= m.shape[1] else m.T for m in matrices]
        rows, columns = map(max, zip(*(m.shape for m in self._matrices), strict=True))
        self._padded = matrices[0].new_zeros(len(matrices), rows, columns)

    def orthogonalise(self, factor: float) -> None:
        torch._foreach_copy_(self._unpadded(self._padded), self._matrices)
        results = self._unpadded(orthogonalise(self._padded))
        for matrix, result in zip(self._matrices, results, strict=True):
            torch.mul(result, factor, out=matrix)

    def _unpadded(self, stack: Tensor) -> list[Tensor]:
        return [stack[n, : len(m), : m.shape[1]] for n, m in enumerate(self._matrices)]


def _stacks(matrices: Sequence[Tensor]) -> list[Stack]:
    """One for all that are small enough to pad, and one for each other shape."""
    groups = defaultdict(list)
    for matrix in matrices:
        is_small = min(matrix.shape) <= _SMALL[0] and max(matrix.shape) <= _SMALL[1]
        groups[None if is_small else matrix.shape].append(matrix)
    return [Stack(group) for group in groups.values()]


class AdamW:
    """Loshchilov and Hutter (2019), with PyTorch's defaults, at `factor` times the given rate."""

    _BETAS, _EPSILON, _WEIGHT_DECAY = (0.9, 0.999), 1e-8, 0.01

    def __init__(self, weights: Tensor, factor: float) -> None:
        self._weights, self._factor = weights, factor
        # The count of steps is a tensor, so that a CUDA graph advances it.
        self.state = torch.zeros_like(weights), torch.zeros_like(weights), weights.new_zeros(())

    def step(self, gradient: Tensor, rate: Tensor) -> None:
        (mean, square, steps), (first, second) = self.state, self._BETAS
        steps.add_(1)
        mean.lerp_(gradient, 1 - first)
        square.lerp_(gradient.square(), 1 - second)
        spread = (square / (1 - second**steps)).sqrt_().add_(self._EPSILON)
        step = (
            (mean / (1 - first**steps)).div_(spread).add_(self._weights, alpha=self._WEIGHT_DECAY)
        )
        self._weights.addcmul_(step, rate, value=-self._factor)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Push the singular values toward 1 by Newton-Schulz iteration, as Muon does.

    It takes a stack of matrices too.
    """
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalise(matrix.mT).mT
    first, third, fifth = _POLYNOMIAL
    add = torch.addmm if matrix.ndim == 2 else torch.baddbmm
    matrix = matrix / (torch.linalg.vector_norm(matrix, dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.mT
        matrix = add(matrix, add(gram, gram, gram, beta=third, alpha=fifth), matrix, beta=first)
    return matrix
