"""Nesterov momentum on one flat vector, with orthogonalised steps for the inner layers.

torch.optim would do the first part, but importing it costs every process two seconds.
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
        self._inner = matrices[1:-1] if settings.orthogonal_rate else []

    @torch.no_grad()
    def step(self, rate: Tensor) -> None:
        """Apply the gradient, then zero it. The update is computed in the gradient's buffer."""
        settings, step = self._settings, self.gradient
        step.mul_((settings.clip / step.norm()).clamp_(max=1))
        torch.add(step, self.velocity, alpha=settings.momentum, out=self.velocity)
        step.add_(self.velocity, alpha=settings.momentum)
        for matrix in self._inner:
            torch.mul(orthogonalise(matrix), settings.orthogonal_rate, out=matrix)
        step.add_(self._weights, alpha=settings.weight_decay)
        self._weights.addcmul_(step, rate, value=-1)
        step.zero_()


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
