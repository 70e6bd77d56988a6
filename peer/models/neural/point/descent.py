"""A torch module's local Adam steps, for diffusion and Dif-MAML."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, isfinite

import numpy as np
import torch

from peer.data.rows import Rows
from peer.models.neural.adam import Adam
from peer.models.neural.architecture import Architecture
from peer.models.neural.encoding import Minibatch
from peer.models.neural.objective import Objective, minimise
from peer.models.neural.point.estimate import NeuralPoint, set_values, values_of
from peer.models.neural.point.maml import Adaptation
from peer.models.point.episodes import Episodes
from peer.seeds import generator
from peer.totals.moments import pooled_moments

# The decay of the running mean of squared gradients: Adam's beta2.
_MEMORY = 0.999


@dataclass(frozen=True)
class DescentOptions:
    rate: float
    steps: int  # a round, at the largest site
    batch: int  # rows, or tasks


class NeuralDescent:
    """Sites take steps in proportion to their rows, so that every row counts about the same.

    Adam alone would undo that: it divides by the size of the site's own gradients, so a site that
    the model fits badly would count for less. So a step is scaled by that size over the network's,
    which neighbours average by diffusion.
    """

    def __init__(
        self, architecture: Architecture, rows: Rows, options: DescentOptions, agent: str
    ) -> None:
        self._architecture, self._rows, self._options = architecture, rows, options
        self._agent = agent
        self._model = architecture.build()
        self._start, self._constants = values_of(self._model), self._model.constants()
        self._adam = Adam([self._model.weights], options.rate)
        # Running means of the squared gradient, and how many steps they cover.
        self.network_square = self._own_square = self._counted = 0.0
        self._moments = np.concatenate([[self.rows], *architecture.encoding.moments(rows)])
        self.precondition(self._moments[None], whole=False)

    @property
    def rows(self) -> int:
        return len(self._rows)

    @property
    def rows_a_round(self) -> int:
        return self._steps * min(self._options.batch, self.rows)

    def moments(self) -> np.ndarray:
        return self._moments

    def precondition(self, site_moments: np.ndarray, whole: bool) -> None:
        counts, (means, variances) = site_moments[:, 0], np.hsplit(site_moments[:, 1:], 2)
        self._scaler = self._architecture.encoding.scaled(*pooled_moments(counts, means, variances))
        self._steps = ceil(self._options.steps * self.rows / max(counts.max(), self.rows, 1))

    def start(self) -> np.ndarray:
        return self._start

    def descend(self, weights: np.ndarray, round_number: int, rate_factor: float) -> np.ndarray:
        if not self._steps:
            return weights
        random = generator(self._architecture.seed, self._agent, round_number, "descent")
        set_values(self._model, weights)
        share = (self._own_square / self.network_square) ** 0.5 if self.network_square else 1
        self._adam.rate = self._options.rate * rate_factor * share
        batches = (self._sample(random) for _ in range(self._steps))
        minimise(self._model, self._adam, batches, self._gradients, random)
        return values_of(self._model)

    def posterior(self, weights: np.ndarray) -> NeuralPoint:
        fitted = self._architecture, self._scaler, self._model.signature, self._constants
        return NeuralPoint(*fitted, weights, self._architecture.encoding.classes)

    def _sample(self, random: np.random.Generator) -> Sequence[Minibatch]:
        """What one step learns from."""
        size = max(min(self._options.batch, self.rows), 2)  # BatchNorm needs two
        positions = random.choice(self.rows, size, replace=size > self.rows)
        return [self._scaler.batch(self._rows[positions])]

    def _gradients(self, sample: Sequence[Minibatch]) -> list[torch.Tensor]:
        gradient = self._gradient(sample)
        if isfinite(square := float(gradient.dot(gradient)) / len(gradient)):
            self._counted = _MEMORY * self._counted + 1
            self._own_square += (square - self._own_square) / self._counted
            self.network_square += (square - self.network_square) / self._counted
        return [gradient]

    def _gradient(self, sample: Sequence[Minibatch]) -> torch.Tensor:
        return self._model.flat_gradient(Objective(self._model).loss(sample[0]))


@dataclass(frozen=True)
class MetaCost:
    episodes: Episodes
    adaptation: Adaptation
    second_order: bool


class MetaDescent(NeuralDescent):
    """Lowers the loss after adapting to a task (Kayaalp, Vlaski and Sayed, 2022).

    Every site with a task counts the same, as in their objective.
    """

    def __init__(
        self,
        architecture: Architecture,
        rows: Rows,
        options: DescentOptions,
        agent: str,
        cost: MetaCost,
    ) -> None:
        self._cost = cost
        super().__init__(architecture, rows, options, agent)

    @property
    def rows(self) -> int:
        return self._cost.episodes.rows

    @property
    def rows_a_round(self) -> int:
        return self._steps * self._options.batch * self._cost.episodes.rows_each

    def precondition(self, site_moments: np.ndarray, whole: bool) -> None:
        super().precondition(site_moments, whole)
        self._steps = self._options.steps if self.rows else 0

    def posterior(self, weights: np.ndarray) -> NeuralPoint:
        ways = self._cost.episodes.ways is not None
        return replace(super().posterior(weights), adaptation=self._cost.adaptation, ways=ways)

    def _sample(self, random: np.random.Generator) -> Sequence[Minibatch]:
        """Each task's examples, then its queries."""
        episodes = [self._cost.episodes.draw(random) for _ in range(self._options.batch)]
        return [self._batch(part) for each in episodes for part in (each.examples, each.queries)]

    def _gradient(self, sample: Sequence[Minibatch]) -> torch.Tensor:
        cost, total = self._cost, torch.zeros_like(self._model.weights)
        for examples, queries in zip(sample[::2], sample[1::2], strict=True):
            loss = cost.adaptation.loss_after(self._model, examples, queries, cost.second_order)
            total += self._model.flat_gradient(loss)
        return total.div_(self._options.batch)

    def _batch(self, positions: np.ndarray) -> Minibatch:
        if (ways := self._cost.episodes.ways) is None:
            return self._scaler.batch(self._rows[positions])
        labels = np.repeat(np.arange(ways, dtype=np.int64), len(positions) // ways)
        return Minibatch(self._scaler.inputs(self._rows[positions]), labels)
