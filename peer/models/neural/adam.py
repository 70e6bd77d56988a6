"""Adam, and a preconditioner for it."""

from __future__ import annotations

from collections.abc import Sequence

import torch

_DIRECTIONS = 16
_MEMORY = 0.8


class Adam:
    """The kernel of `torch.optim.Adam(fused=True)`, whose class takes seconds to import."""

    def __init__(self, tensors: Sequence[torch.Tensor], betas: tuple[float, float]) -> None:
        self._tensors = [each.detach() for each in tensors]
        self._betas = betas
        self._first = [torch.zeros_like(each) for each in self._tensors]
        self._second = [torch.zeros_like(each) for each in self._tensors]
        self._count = torch.zeros((), device=self._tensors[0].device)

    def step(self, gradients: list[torch.Tensor], rate: float, epsilon: float = 1e-8) -> None:
        self._count += 1
        torch._fused_adam_(
            self._tensors,
            gradients,
            self._first,
            self._second,
            [],
            [self._count] * len(gradients),
            lr=rate,
            beta1=self._betas[0],
            beta2=self._betas[1],
            weight_decay=0.0,
            eps=epsilon,
            amsgrad=False,
            maximize=False,
        )


class Deflation:
    """Damps a weight matrix's gradient along the few input directions that dominate it.

    Those directions (the mean input, above all) limit the step size, and differ most between sites
    with different classes. They are tracked by subspace iteration on the gradients, so nothing
    need be known of the layer. The map is positive definite: it moves no optimum.
    """

    @staticmethod
    def suits(matrix: torch.Tensor) -> bool:
        return matrix.shape[0] >= 2 * _DIRECTIONS and matrix.shape[1] >= 4 * _DIRECTIONS

    def __init__(self, matrix: torch.Tensor) -> None:
        start = torch.randn(
            matrix.shape[1], _DIRECTIONS, generator=torch.Generator().manual_seed(0)
        )
        self._basis = start.to(matrix.device) / matrix.shape[1] ** 0.5
        self._strength = matrix.new_zeros(_DIRECTIONS)
        self._damping = torch.zeros_like(self._basis).T

    def observe(self, gradient: torch.Tensor) -> None:
        for _ in range(1 if self._strength[0] > 0 else 2):
            image = ((gradient @ self._basis).T @ gradient).T
            image = torch.lerp(image, self._basis * self._strength, _MEMORY)
            if not bool(image.isfinite().all() and image.any()):
                return
            self._basis, self._strength, _ = torch.linalg.svd(image, full_matrices=False)
        # The floor keeps a gradient of low rank from being damped to nothing.
        weakest = torch.maximum(self._strength[-1], self._strength[0] * 1e-2)
        kept = (weakest / self._strength).clamp(max=1)
        self._damping = (self._basis * (1 - kept)).T.contiguous()

    def apply(self, gradient: torch.Tensor) -> None:
        gradient.addmm_(gradient @ self._basis, self._damping, alpha=-1)
