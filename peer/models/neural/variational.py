"""The paper's local update (its eqs. 19 and 20), by Bayes by Backprop (Blundell et al., 2015)."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil, log

import numpy as np
import torch

from peer.beliefs.meanfield import PRECISIONS, MeanField
from peer.data.rows import Rows
from peer.models.neural.adam import Adam
from peer.models.neural.architecture import Architecture
from peer.models.neural.encoding import Minibatch, Scaler
from peer.models.neural.objective import Objective, minimise
from peer.models.neural.posterior import NeuralPosterior
from peer.seeds import generator
from peer.totals.moments import central_moments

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

    These rules have no records, so the inputs' moments are pooled among the belief's statistics.
    As in push-sum they carry a weight, which is 1 at a site with rows and 0 elsewhere: first the
    weight, then the weight times the means and the mean squares.
    """

    def __init__(
        self, architecture: Architecture, options: VariationalOptions, data: Rows, agent: str
    ) -> None:
        self.rows = len(data)
        self._architecture = architecture
        self._options = options
        self._data = data
        self._agent = agent
        self._model = architecture.build()
        self._initial = self._model.weights.clone()
        self._first_precision = np.float32(np.clip(1 / options.prior_variance, *PRECISIONS))

    def prior(self) -> MeanField:
        mean, variance = self._architecture.encoding.moments(self._data)
        scales = np.concatenate([[1], mean, mean**2 + variance]) * bool(self.rows)
        return MeanField(
            np.zeros(len(self._initial), np.float32),
            np.full(len(self._initial), self._first_precision),
            np.append(self._model.statistics(), scales),
        )

    def update(self, belief: MeanField, round_number: int) -> MeanField:
        options, model = self._options, self._model
        rows = ceil(options.share * self.rows)
        steps = _PASSES * ceil(rows / options.batch) if options.steps is None else options.steps
        if not self.rows or not steps:
            return belief
        prior_mean, prior_precision = model.tensor(belief.mean), model.tensor(belief.precision)
        mean, log_sd = prior_mean.clone(), prior_precision.log().mul_(-0.5)
        if not belief.mean.any():
            mean, log_sd = self._initial.clone(), log_sd.clamp_(max=log(_FIRST_SD))
        scaler = self._scaler(belief)
        objective = Objective(model, self._noise(scaler))
        random = generator(self._architecture.seed, self._agent, round_number, "batch")
        drawn = np.arange(rows) if rows == self.rows else random.choice(self.rows, rows, False)
        model.set_statistics(belief.statistics)

        def gradients(batch: Minibatch) -> list[torch.Tensor]:
            """Of the negative ELBO, by the reparameterisation trick with one draw."""
            sd = log_sd.exp()
            deviation = torch.randn_like(sd).mul_(sd)
            torch.add(mean, deviation, out=model.weights)
            slope = model.flat_gradient(objective.loss(batch) * self.rows)
            by_log_sd = deviation.mul_(slope).addcmul_(sd.square_(), prior_precision).sub_(1)
            return [slope.addcmul_(mean - prior_mean, prior_precision), by_log_sd]

        chosen = (random.choice(drawn, min(options.batch, rows), False) for _ in range(steps))
        batches = (scaler.batch(self._data[at]) for at in chosen)
        minimise(model, Adam([mean, log_sd], options.rate), batches, gradients, random)
        statistics = model.statistics()
        return MeanField(
            mean.numpy(force=True),
            log_sd.mul_(-2).exp_().numpy(force=True),
            np.append(statistics, belief.statistics[len(statistics) :]),
        )

    def sketch(self, belief: MeanField, round_number: int) -> MeanField:
        return belief.sketch(self._architecture.seed)

    def posterior(self, belief: MeanField) -> NeuralPosterior:
        model, scaler = self._model, self._scaler(belief)
        fitted = self._architecture, scaler, model.signature, model.constants()
        return NeuralPosterior(*fitted, lambda: belief, self._noise(scaler))

    def _scaler(self, belief: MeanField) -> Scaler:
        encoding = self._architecture.encoding
        scales = belief.statistics[-2 * encoding.scales - 1 :]
        return encoding.scaled(*central_moments(scales[0], *np.split(scales[1:], 2)))

    def _noise(self, scaler: Scaler) -> float:
        if self._model.job.loss:
            return 0.0
        sd = self._options.noise
        return 1.0 if sd is None else float(sd / scaler.scale[-1]) ** 2
