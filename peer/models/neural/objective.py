"""The objective and the training loop that all gradient algorithms on torch modules share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch.nn import functional

from peer.errors import BaygoError
from peer.models.neural.adam import Adam
from peer.models.neural.architecture import cause_of
from peer.models.neural.encoding import Minibatch
from peer.models.neural.flat import FlatModule
from peer.models.neural.modules import seeded

B = TypeVar("B")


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
        return self.of_outputs(self.model.outputs(batch.inputs, parameters), batch.targets)

    def of_outputs(self, outputs: torch.Tensor, encoded: np.ndarray) -> torch.Tensor:
        """The rows' losses, from what `FlatModule.outputs` gave and the batch's targets."""
        targets, own = torch.from_numpy(encoded).to(outputs.device), self.model.job.loss
        if targets.is_floating_point():
            # Equal shapes, or a loss would broadcast one against the other.
            outputs = outputs if targets.ndim > 1 else outputs[:, 0]
            losses = (own or self._gaussian)(outputs, targets)
        else:
            logits = outputs[:, : self.classes] + self.logit_adjustment
            losses = (own or partial(functional.cross_entropy, reduction="none"))(logits, targets)
        if (shape := tuple(getattr(losses, "shape", ())))[:1] != (len(targets),):
            raise BaygoError(
                f"the job's loss must give a value for each row, as with reduction='none', but "
                f"for {len(targets)} rows it gives shape {shape}"
            )
        return losses.flatten(1).sum(1) if losses.ndim > 1 else losses

    def _gaussian(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return (outputs - targets).square() / (2 * self.noise)

    def loss(self, batch: Minibatch, parameters: Sequence[torch.Tensor] = ()) -> torch.Tensor:
        return self.row_losses(batch, parameters).mean()


def minimise(
    model: FlatModule,
    adam: Adam,
    batches: Iterable[B],
    gradients: Callable[[B], list[torch.Tensor]],
    random: np.random.Generator,
    after_step: Callable[[B], None] = lambda batch: None,
) -> None:
    """One step of `adam` a batch, in training mode, with dropout seeded from `random`.

    `gradients` gives one for each of `adam`'s tensors. Raises BaygoError.
    """
    try:
        with seeded(int(random.integers(2**63)), model.weights.device):
            model.set_training(True)
            for batch in batches:
                adam.step(gradients(batch))
                after_step(batch)
            model.set_training(False)
    except Exception as error:
        # A module is the user's own code, and may fail in training though it passed its probe.
        raise BaygoError(f"the model failed in training: {cause_of(error)}") from error
