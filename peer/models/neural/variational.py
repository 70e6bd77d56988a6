"""The paper's local update for networks (its eqs. 19 and 20), by Bayes by backprop."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil, log

import numpy as np
import torch

from peer.beliefs.meanfield import PRECISIONS, MeanField
from peer.data.rows import Rows
from peer.models.neural.adam import Adam
from peer.models.neural.architecture import Architecture, users_training
from peer.models.neural.encoding import Scaler
from peer.models.neural.modules import seeded
from peer.models.neural.objective import mean_loss
from peer.models.neural.posterior import NeuralPosterior
from peer.seeds import generator

_PASSES = 5
# A search that began at the first prior, N(0, I), would drown every gradient in noise.
_FIRST_SD = 0.02


@dataclass(frozen=True)
class VariationalOptions:
    rate: float
    batch: int
    prior_variance: float
    share: float  # of the rows, drawn afresh each round: the batch of the paper's step 3
    steps: int | None  # a round; by default five passes over the rows drawn
    noise: float | None  # the sd of a numeric target; by default that of the target itself


class Variational:
    """Minimises KL(q || last pooled posterior) - E_q[log likelihood of the site's rows].

    These rules have no records, so the scales of the inputs are pooled as statistics: a mark that
    is 1 at a site with rows, then the means and the mean squares, all times that mark.
    """

    def __init__(
        self, architecture: Architecture, options: VariationalOptions, data: Rows, agent: str
    ) -> None:
        self.rows = len(data)
        self._architecture = architecture
        self._options = options
        self._data = data
        self._agent = agent
        self._network = architecture.build()
        self._initial = self._network.weights.clone()
        self._layout = self._network.layout()
        self._first_precision = np.float32(np.clip(1 / options.prior_variance, *PRECISIONS))

    def prior(self) -> MeanField:
        mean, variance = self._architecture.encoding.moments(self._data)
        scales = np.concatenate([[1], mean, mean**2 + variance]) * bool(self.rows)
        return MeanField(
            np.zeros(len(self._initial), np.float32),
            np.full(len(self._initial), self._first_precision),
            np.append(self._network.statistics(), scales),
        )

    def update(self, belief: MeanField, round_number: int) -> MeanField:
        options, network = self._options, self._network
        rows = ceil(options.share * self.rows)
        steps = _PASSES * ceil(rows / options.batch) if options.steps is None else options.steps
        if not self.rows or not steps:
            return belief
        prior_mean, prior_precision = network.tensor(belief.mean), network.tensor(belief.precision)
        mean, log_sd = prior_mean.clone(), prior_precision.log().mul_(-0.5)
        if not belief.mean.any():
            mean, log_sd = self._initial.clone(), log_sd.clamp_(max=log(_FIRST_SD))
        adam, scaler = Adam([mean, log_sd], (0.9, 0.999)), self._scaler(belief)
        random = generator(self._architecture.seed, self._agent, round_number, "batch")
        drawn = np.arange(rows) if rows == self.rows else random.choice(self.rows, rows, False)
        network.set_statistics(belief.statistics)
        with seeded(int(random.integers(2**63)), mean.device), users_training():
            network.module.train()
            for _ in range(steps):
                batch = self._data[random.choice(drawn, min(options.batch, rows), False)]
                sd = log_sd.exp()
                deviation = torch.randn_like(sd).mul_(sd)
                torch.add(mean, deviation, out=network.weights)
                outputs = network.outputs(scaler.inputs(batch))
                loss = mean_loss(outputs, scaler.targets(batch), self._noise(scaler)) * self.rows
                slope = torch.cat([each.view(-1) for each in network.gradients(loss)])
                by_log_sd = deviation.mul_(slope).addcmul_(sd.square_(), prior_precision).sub_(1)
                adam.step(
                    [slope.addcmul_(mean - prior_mean, prior_precision), by_log_sd], options.rate
                )
            network.module.eval()
        statistics = network.statistics()
        return MeanField(
            mean.numpy(force=True),
            log_sd.mul_(-2).exp_().numpy(force=True),
            np.append(statistics, belief.statistics[len(statistics) :]),
        )

    def sketch(self, belief: MeanField, round_number: int) -> MeanField:
        return belief.sketch(self._architecture.seed)

    def posterior(self, belief: MeanField) -> NeuralPosterior:
        scaler, constants = self._scaler(belief), self._network.constants()
        return NeuralPosterior(
            self._architecture, scaler, lambda: belief, self._noise(scaler), self._layout, constants
        )

    def _scaler(self, belief: MeanField) -> Scaler:
        encoding = self._architecture.encoding
        scales = belief.statistics[-2 * encoding.scales - 1 :]
        mean, square = np.split(scales[1:] / (scales[0] or 1), 2)
        variance = square - mean**2
        return encoding.scaled(mean, np.where(variance > 1e-14 * square, variance, 0))

    def _noise(self, scaler: Scaler) -> float:
        return (
            1.0
            if self._options.noise is None
            else float(self._options.noise / scaler.scale[-1]) ** 2
        )
