"""Adam, with a lower bound on its second moments."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.optim.adam import adam


class Adam:
    """Calls torch's functional form: making a `torch.optim.Adam` takes seconds of imports.

    `rate` and `epsilon` may be changed between steps. `factors` are each tensor's on those two.
    """

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        rate: float,
        betas: tuple[float, float] = (0.9, 0.999),
        factors: Sequence[tuple[float, float]] = (),
    ) -> None:
        self.rate, self.epsilon = rate, 1e-8
        self._tensors, self._betas = list(tensors), betas
        self._first = [torch.zeros_like(each) for each in tensors]
        self._second = [torch.zeros_like(each) for each in tensors]
        self._steps = [each.new_zeros(()) for each in tensors]
        self._groups: dict[tuple[float, float], list[int]] = {}
        for position, each in enumerate(factors or [(1.0, 1.0)] * len(tensors)):
            self._groups.setdefault(each, []).append(position)

    def bound_second_moments(self, squares: Sequence[torch.Tensor]) -> None:
        """Raises the running mean of each squared gradient to at least the one given.

        It is AMSGrad's maximum, with the bound in place of the past values.
        """
        share = 1 - self._betas[1] ** float(self._steps[0])  # Adam's bias correction undoes it
        for second, square in zip(self._second, squares, strict=True):
            second.clamp_(min=square.view(second.shape).mul_(share))

    def step(self, gradients: list[torch.Tensor]) -> None:
        held = self._tensors, gradients, self._first, self._second, self._steps
        for (rate, epsilon), group in self._groups.items():
            tensors, own, first, second, steps = ([each[at] for at in group] for each in held)
            adam(
                tensors,
                own,
                first,
                second,
                [],
                steps,
                fused=True,
                lr=self.rate * rate,
                beta1=self._betas[0],
                beta2=self._betas[1],
                weight_decay=0.0,
                eps=self.epsilon * epsilon,
                amsgrad=False,
                maximize=False,
            )
