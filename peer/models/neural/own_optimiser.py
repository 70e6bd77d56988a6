"""A job's optimiser, in the place of `Adam`."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from peer.errors import BaygoError
from peer.models.neural.flat import FlatModule
from peer.models.neural.job import blaming


class OwnOptimiser:
    """`rate` is a factor on the step sizes that the job gave it. `epsilon` has no effect."""

    def __init__(self, model: FlatModule) -> None:
        assert model.job.optimiser is not None
        self.rate, self.epsilon, self._parameters = 1.0, 0.0, model.parameters
        with blaming("the job's optimiser"):
            made = model.job.optimiser(list(model.parameters))
        if not isinstance(made, torch.optim.Optimizer):
            raise BaygoError(f"the job's optimiser gave {type(made).__name__}, not a torch one")
        self._optimiser = made
        self._rates = [group.get("lr") for group in made.param_groups]

    def bound_second_moments(self, squares: Sequence[torch.Tensor]) -> None:
        """Does nothing, since the state of a job's optimiser is unknown."""

    def step(self, gradients: list[torch.Tensor]) -> None:
        for group, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
            group["lr"] = rate and rate * self.rate
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        with blaming("the job's optimiser"):
            self._optimiser.step()
