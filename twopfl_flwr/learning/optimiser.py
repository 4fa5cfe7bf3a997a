"""Nesterov momentum on one flat vector, with orthogonalised steps for the inner layers, and AdamW
for a transformer's tuned blocks.

torch.optim has two of these, but importing it costs every process two seconds.
"""

import torch
from torch import Tensor

from twopfl_flwr.config.schema import Optimiser
from twopfl_flwr.learning.network import Network, span

# Muon's Newton-Schulz polynomial (Jordan et al., 2024).
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 3


class Momentum:
    def __init__(self, network: Network, settings: Optimiser) -> None:
        self._settings = settings
        parameters = network.parameters
        self._weights = network.flat[: span(parameters)]
        self.gradient = torch.zeros_like(self._weights)
        self.velocity = torch.zeros_like(self._weights)
        matrices = []
        for parameter, view in zip(parameters, network.views(self.gradient), strict=True):
            parameter.grad = view
            if view.ndim > 1 and len(view) > 1:
                columns = view[0].numel()
                matrices.append(view.as_strided((len(view), columns), (columns, 1)))
        model = network.spec.model
        self._inner = matrices[1:-1] if settings.orthogonal_rate and not model.frozen else []
        # The blocks' parameters come before the head's.
        self._blocks = span(list(network.model.body.parameters())) if model.tuned_blocks else 0
        self._adamw = AdamW(self._weights[: self._blocks], model.block_rate or 0)

    def reset(self) -> None:
        for state in (self.gradient, self.velocity, *self._adamw.state):
            state.zero_()

    @torch.no_grad()
    def step(self, rate: Tensor) -> None:
        """Apply the gradient, then zero it. The update is computed in the gradient's buffer."""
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
        step.add_(weights, alpha=settings.weight_decay)
        weights.addcmul_(step, rate, value=-1)
        self.gradient.zero_()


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
    """Push the singular values toward 1 by Newton-Schulz iteration, as Muon does."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    first, third, fifth = _POLYNOMIAL
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=third, alpha=fifth), matrix, beta=first)
    return matrix
