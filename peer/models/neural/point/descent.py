"""A torch module's local steps for diffusion and Dif-MAML. They are Adam's."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import ceil

import numpy as np
import torch

from peer.data.rows import Rows
from peer.models.neural.adam import Adam
from peer.models.neural.architecture import Architecture, users_training
from peer.models.neural.modules import seeded
from peer.models.neural.objective import mean_loss
from peer.models.neural.point.estimate import NeuralPoint, set_values, values_of
from peer.models.neural.point.maml import Adaptation, Batch, flat_gradient
from peer.models.point.episodes import Episodes
from peer.seeds import generator


@dataclass(frozen=True)
class DescentOptions:
    rate: float
    steps: int  # a round, at the largest site
    batch: int  # rows, or tasks


class NeuralDescent:
    """Sites take steps in proportion to their rows, so that every row counts about the same."""

    def __init__(
        self, architecture: Architecture, rows: Rows, options: DescentOptions, agent: str
    ) -> None:
        self._architecture, self._rows, self._options = architecture, rows, options
        self._agent = agent
        self._network = architecture.build()
        self._network.module.train()
        self._layout, self._start = self._network.layout(), values_of(self._network)
        self._constants = self._network.constants()
        self._adam = Adam([self._network.weights], (0.9, 0.999))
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
        shares, origin = counts / max(counts.sum(), 1), means[counts.argmax()]
        mean = origin + shares @ (means - origin)
        variance = shares @ (variances.clip(0) + (means - mean) ** 2)
        self._scaler = self._architecture.encoding.scaled(mean, variance)
        self._steps = ceil(self._options.steps * self.rows / max(counts.max(), self.rows, 1))

    def start(self) -> np.ndarray:
        return self._start

    def descend(self, weights: np.ndarray, round_number: int, rate_factor: float) -> np.ndarray:
        if not self._steps:
            return weights
        random = generator(self._architecture.seed, self._agent, round_number, "descent")
        set_values(self._network, weights)
        with seeded(int(random.integers(2**63)), self._architecture.device), users_training():
            for _ in range(self._steps):
                self._adam.step([self._gradient(random)], self._options.rate * rate_factor)
        return values_of(self._network)

    def posterior(self, weights: np.ndarray) -> NeuralPoint:
        classes = self._architecture.encoding.classes
        return NeuralPoint(
            self._architecture, self._scaler, weights, self._layout, self._constants, classes
        )

    def _gradient(self, random: np.random.Generator) -> torch.Tensor:
        size = max(min(self._options.batch, self.rows), 2)  # BatchNorm needs two
        inputs, targets = self._batch(random.choice(self.rows, size, replace=size > self.rows))
        return flat_gradient(self._network, mean_loss(self._network.outputs(inputs), targets, 1.0))

    def _batch(self, positions: np.ndarray) -> Batch:
        rows = self._rows[positions]
        return self._scaler.inputs(rows), self._scaler.targets(rows)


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

    def _gradient(self, random: np.random.Generator) -> torch.Tensor:
        cost, total = self._cost, torch.zeros_like(self._network.weights)
        for _ in range(self._options.batch):
            episode = cost.episodes.draw(random)
            examples, queries = self._batch(episode.examples), self._batch(episode.queries)
            loss = cost.adaptation.loss_after(self._network, examples, queries, cost.second_order)
            total += flat_gradient(self._network, loss)
        return total / self._options.batch

    def _batch(self, positions: np.ndarray) -> Batch:
        if (ways := self._cost.episodes.ways) is None:
            return super()._batch(positions)
        labels = np.repeat(np.arange(ways, dtype=np.int64), len(positions) // ways)
        return self._scaler.inputs(self._rows[positions]), labels
