"""The objective and the training loop that all gradient algorithms on torch modules share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch.nn import functional

from peer.errors import BaygoError
from peer.models.neural.adam import Adam
from peer.models.neural.encoding import Minibatch
from peer.models.neural.flat import FlatModule
from peer.models.neural.job import blaming
from peer.models.neural.modules import seeded
from peer.models.neural.own_optimiser import OwnOptimiser

B = TypeVar("B")
# A larger weight means that training has diverged.
_DIVERGED = 1e3


@dataclass(frozen=True)
class Objective:
    """The negative log likelihood, less constants: categorical for classes, else Gaussian.

    A job's own loss takes its place, and is then treated as one (a Gibbs posterior).
    """

    model: FlatModule
    noise: torch.Tensor | float = 1.0  # the variance of the numeric targets, or of each
    logit_adjustment: torch.Tensor | float = 0.0
    classes: int | None = None  # only so many of the first outputs count; by default all

    def row_losses(self, batch: Minibatch, parameters: Sequence[torch.Tensor] = ()) -> torch.Tensor:
        """Shape (rows,). `parameters`, if given, stand in for the model's own."""
        outputs = self.model.outputs(batch.inputs, parameters)
        losses = self.of_outputs(outputs, batch.targets)
        # NaN from weights that have blown up is divergence, which smaller steps may cure.
        if not (losses.isfinite().all() or parameters) and self._has_ordinary_weights:
            if outputs.isnan().any():
                raise BaygoError("the module gives NaN: look for NaN in its inputs and its layers")
            if self.model.job.loss and outputs.isfinite().all():
                raise BaygoError("the job's loss gives NaN or infinity, though the outputs do not")
        return losses

    def check_gradients(self, gradients: Sequence[torch.Tensor]) -> None:
        """No smaller step cures a gradient that is NaN at ordinary weights."""
        if any(each.isnan().any() for each in gradients) and self._has_ordinary_weights:
            raise BaygoError(
                "the gradient is NaN: look in the module and the loss for such as sqrt(0) or log(0)"
            )

    @property
    def _has_ordinary_weights(self) -> bool:
        return bool(self.model.weights.abs().max() < _DIVERGED)

    def of_outputs(self, outputs: torch.Tensor, encoded: np.ndarray) -> torch.Tensor:
        """The rows' losses, from what `FlatModule.outputs` gave and the batch's targets."""
        targets, own = torch.from_numpy(encoded).to(outputs.device), self.model.job.loss
        if len(outputs) != len(targets):
            raise BaygoError(f"the module gives {len(outputs)} rows for a batch of {len(targets)}")
        if targets.is_floating_point():
            # Equal shapes, or a loss would broadcast one against the other.
            outputs = outputs if targets.ndim > 1 else outputs[:, 0]
        else:
            outputs = outputs[:, : self.classes] + self.logit_adjustment
        with blaming("the job's loss") if own else nullcontext():
            losses = (own or self._likelihood)(outputs, targets)
        if (shape := tuple(getattr(losses, "shape", ())))[:1] != (len(targets),):
            raise BaygoError(
                f"the job's loss must give a value for each row, as with reduction='none', but "
                f"for {len(targets)} rows it gives shape {shape}"
            )
        return losses.flatten(1).sum(1) if losses.ndim > 1 else losses

    def _likelihood(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if targets.is_floating_point():
            return (outputs - targets).square() / (2 * self.noise)
        return functional.cross_entropy(outputs, targets, reduction="none")

    def loss(self, batch: Minibatch, parameters: Sequence[torch.Tensor] = ()) -> torch.Tensor:
        return self.row_losses(batch, parameters).mean()


def minimise(
    model: FlatModule,
    adam: Adam | OwnOptimiser,
    batches: Iterable[B],
    gradients: Callable[[B], list[torch.Tensor]],
    random: np.random.Generator,
) -> None:
    """One step of `adam` a batch, in training mode, with dropout seeded from `random`.

    `gradients` gives one for each of `adam`'s tensors. Raises BaygoError.
    """
    with blaming("training the module"), seeded(int(random.integers(2**63)), model.weights.device):
        model.set_training(True)
        for batch in batches:
            adam.step(gradients(batch))
        model.set_training(False)
