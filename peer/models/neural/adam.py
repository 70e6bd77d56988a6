"""Adam without `torch.optim`."""

from __future__ import annotations

from collections.abc import Sequence

import torch


class Adam:
    """The kernel of `torch.optim.Adam(fused=True)`, whose class takes seconds to import."""

    def __init__(self, tensors: Sequence[torch.Tensor], betas: tuple[float, float]) -> None:
        self._tensors = [each.detach() for each in tensors]
        self._betas = betas
        self._first = [torch.zeros_like(each) for each in self._tensors]
        self._second = [torch.zeros_like(each) for each in self._tensors]
        self._count = torch.zeros((), device=self._tensors[0].device)
        self._level = self._levelled_at = 0.0

    def expect(self, squares: Sequence[torch.Tensor]) -> None:
        """Raises the running mean of each squared gradient to at least the one given.

        A sudden rise in all of them, as when new rows arrive, counts only for the steps that it
        has lasted, or it would slow a hundred more.
        """
        beta, count = self._betas[1], float(self._count)
        level = sum(float(square.mean()) for square in squares)
        self._level += (1 - beta ** (count - self._levelled_at)) * (level - self._level)
        self._levelled_at = count
        share = min(1 - beta**count, self._level / max(level, 1e-30))
        for second, square in zip(self._second, squares, strict=True):
            second.clamp_(min=square.view(second.shape).mul_(share))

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
