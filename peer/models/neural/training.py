"""The default local update: Adam on the log posterior, with a running Fisher estimate."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from math import exp

import numpy as np
import torch

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.beliefs.tempered import LOG_FISHERS, Blocks, Tempered
from peer.data.rows import Rows
from peer.models.neural.adam import Adam
from peer.models.neural.architecture import Architecture, users_training
from peer.models.neural.deflation import deflations_of, observing
from peer.models.neural.drift import DriftCorrection
from peer.models.neural.encoding import Scaler
from peer.models.neural.local_trainer import Diverged, RoundInput
from peer.models.neural.modules import seeded
from peer.models.neural.objective import mean_loss
from peer.models.neural.posterior import NeuralPosterior

_RATE = 0.0035
# A layer whose outputs are normalised cannot blow them up, and learns better with larger steps.
_NORMALISED_RATE = 0.01
_NORMALISERS = torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.GroupNorm
_BETAS = (0.6, 0.99)
_MEASURE_EVERY = 4  # steps
_AVERAGED = 0.35  # of a round's steps
_FISHER_RENEWAL = 0.7  # a round
# A numeric target's noise is judged on rows kept out of this much of the schedule.
_CHECKED_UNTIL = 0.6
_MOST_CHECK_ROWS = 512
_LEAST_NOISE = 1e-4
_NOISE_RENEWAL = 0.3


@dataclass(frozen=True)
class TrainingOptions:
    rate: float | None  # by default, from the kinds of layer
    batch: int
    prior_variance: float
    tempering: float
    about_zero: bool  # the prior of weight matrices is centred on zero, not on their start
    noise: float | None = None  # the sd of a numeric target in its own units, if it is known


class TemperedTrainer:
    """A belief's last two statistics are a numeric target's mean squared error on the rows trained
    on, and how much larger it is on others. Their sum is the noise, which the first alone would
    put ever lower as the network learned its rows by heart.
    """

    def __init__(self, architecture: Architecture, options: TrainingOptions) -> None:
        self.encoding = architecture.encoding
        self._architecture = architecture
        self._options = options
        self._network = network = architecture.build()
        self._initial = network.weights.clone()
        self._blocks = Blocks.of([each.shape for each in network.parameters])
        self._first_statistics = np.append(network.statistics(), [1.0, 0.0])
        self._layout = network.layout()
        normalised = any(isinstance(each, _NORMALISERS) for each in network.module.modules())
        self._rate = options.rate or (_NORMALISED_RATE if normalised else _RATE)
        self._caution = 1.0
        self.forget()

    def prior(self) -> Tempered:
        floor = self._options.tempering / self._options.prior_variance
        return Tempered.prior(self._blocks, floor, self._first_statistics)

    def forget(self) -> None:
        self._adam = Adam(self._network.parameters, _BETAS)
        self._deflations = deflations_of(self._network)
        self._drift = DriftCorrection()
        self._unseen = np.empty(0, np.intp)  # the rest of the current pass over the rows
        self._pass_over = 0

    def train(self, belief: Tempered, given: RoundInput) -> Tempered:
        network, rows = self._network, given.rows
        rate = self._rate * self._caution * (1 - given.progress)
        passes = given.steps * self._options.batch / len(rows)
        start = self._drift.corrected(belief.displacement, rate, passes)
        network.weights.copy_(network.tensor(start)).add_(self._initial)
        # Left alone, Adam blows a site's faint gradient on a class that it lacks up to a full step,
        # and the sites without the class outvote the one that has it.
        self._adam.expect(list(self._network_squares(belief)))
        network.set_statistics(belief.statistics)
        checked = not self.encoding.classes and given.progress < _CHECKED_UNTIL
        check = np.arange(4, len(rows) if checked else 0, max(5, len(rows) // _MOST_CHECK_ROWS))
        trained = np.delete(np.arange(len(rows)), check)
        errors = self._errors(belief, given, trained, check)
        with seeded(int(given.random.integers(2**63)), network.weights.device), users_training():
            network.module.train()
            displacement, fisher = self._descend(
                given, trained, rate, self._noise(belief, given.scaler)
            )
            network.module.eval()
        # A belief that nobody has trained has no Fisher information to go on from.
        renewal = _FISHER_RENEWAL if belief.fisher.max() > 1e-20 else 1.0
        learned = replace(
            belief,
            displacement=displacement.numpy(force=True),
            fisher=belief.fisher + renewal * (fisher.clip(max=exp(LOG_FISHERS[1])) - belief.fisher),
            statistics=np.append(network.statistics(), errors),
        )
        self._drift.note(learned.displacement, rate)
        try:
            return learned.unpack(learned.pack())
        except InvalidParcel as error:
            self._caution /= 2
            self.forget()
            raise Diverged(str(error)) from error

    def _network_squares(self, belief: Tempered) -> Iterator[torch.Tensor]:
        """The mean squared gradient of a batch across the network, from the pooled Fisher."""
        factors = self._network.tensor(belief.fisher).split(list(chain(*self._blocks.shapes)))
        for rows, columns in zip(factors[::2], factors[1::2], strict=True):
            yield torch.outer(rows / rows.mean().clamp(min=1e-30), columns / self._options.batch)

    def _descend(
        self, given: RoundInput, trained: np.ndarray, rate: float, noise: float
    ) -> tuple[torch.Tensor, np.ndarray]:
        """The average shift over the last steps, and the Fisher factors met on the way."""
        network, options, scaler = self._network, self._options, given.scaler
        pull = 1 / (options.prior_variance * given.network_rows)
        logit_adjustment = network.tensor(given.logit_adjustment).float()
        initial, average = network.views(self._initial), torch.zeros_like(self._initial)
        # Counted back from the last step, so that a short round has them too.
        measured = range(given.steps - 1, -1, -_MEASURE_EVERY)
        averaged = range(given.steps - 1, int(given.steps * (1 - _AVERAGED)) - 1, -2)
        measures, pull = [], pull * given.steps / len(measured)
        # With a smaller epsilon the prior alone would shake a weight that sits at its centre, and
        # one that still equals its start costs the payload next to nothing.
        epsilon = max(1e-8, (0.1 if options.about_zero else 10) * rate * pull)
        for step, batch in enumerate(self._batches(given, trained)):
            with observing(self._deflations.values() if step in measured or not step else ()):
                outputs = network.outputs(scaler.inputs(batch))
            loss = mean_loss(
                outputs + logit_adjustment if len(logit_adjustment) else outputs,
                scaler.targets(batch),
                noise,
            )
            gradients = network.gradients(loss)
            matrices = self._matrices(gradients)
            if step in measured:
                measures.append(_mean_squares(matrices) * options.batch)
                # The prior's pull is slight, so it is applied for several steps at once.
                for gradient, now, start in zip(
                    gradients, network.parameters, initial, strict=True
                ):
                    if not (options.about_zero and now.ndim > 1):
                        gradient.add_(now.detach() - start, alpha=pull)
                    elif gradient.any():  # an unused layer stays as it is
                        gradient.add_(now.detach(), alpha=pull)
            for position, deflation in self._deflations.items():
                deflation.apply(matrices[position])
            self._adam.step(gradients, rate, epsilon)
            if step in averaged:
                average.add_(network.weights - self._initial, alpha=1 / len(averaged))
        return average, torch.stack(measures[len(measures) // 2 :]).mean(0).numpy(force=True)

    def _batches(self, given: RoundInput, trained: np.ndarray) -> Iterator[Rows]:
        size = self._options.batch
        for _ in range(given.steps):
            # The squared gradient of a batch shows the Fisher information only if its rows are
            # as good as independent, so a small site draws them with replacement.
            if len(trained) < 8 * size:
                yield given.rows[given.random.choice(trained, size)]
                continue
            if len(self._unseen) < size or self._pass_over != len(trained):
                self._unseen, self._pass_over = given.random.permutation(trained), len(trained)
            chosen, self._unseen = self._unseen[:size], self._unseen[size:]
            yield given.rows[chosen]

    def _errors(
        self, belief: Tempered, given: RoundInput, trained: np.ndarray, check: np.ndarray
    ) -> np.ndarray:
        errors = belief.statistics[-2:].copy()
        if not self.encoding.classes:
            sample = given.random.choice(trained, min(len(trained), _MOST_CHECK_ROWS), False)
            fitted = self._squared_error(given.rows[sample], given.scaler)
            errors[0] += _NOISE_RENEWAL * (fitted - errors[0])
            if len(check):
                excess = self._squared_error(given.rows[check], given.scaler) - fitted
                errors[1] += _NOISE_RENEWAL * (excess - errors[1])
        return errors

    @torch.no_grad()
    def _squared_error(self, rows: Rows, scaler: Scaler) -> float:
        return float(
            mean_loss(self._network.outputs(scaler.inputs(rows)), scaler.targets(rows), 0.5)
        )

    def _noise(self, belief: Tempered, scaler: Scaler) -> float:
        if self._options.noise is not None:
            return max(float(self._options.noise / scaler.scale[-1]) ** 2, _LEAST_NOISE**2)
        fitted, excess = belief.statistics[-2:]
        return float(max(fitted + max(excess, 0), _LEAST_NOISE))

    def _matrices(
        self, tensors: list[torch.Tensor] | list[torch.nn.Parameter]
    ) -> list[torch.Tensor]:
        return [each.view(shape) for each, shape in zip(tensors, self._blocks.shapes, strict=True)]

    def posterior(self, belief: Tempered, scaler: Scaler) -> NeuralPosterior:
        return NeuralPosterior(
            self._architecture,
            scaler,
            lambda: belief.expanded(self._initial.numpy(force=True)),
            self._noise(belief, scaler),
            self._layout,
            self._network.constants(),
        )

    def state(self) -> Parcel:
        return Parcel(arrays=self._network.counters())

    def restore(self, state: Parcel) -> None:
        held = self._network.counters()
        self._network.set_constants(
            {name: state.array(name, each.shape, each.dtype.type) for name, each in held.items()}
        )


def _mean_squares(matrices: list[torch.Tensor]) -> torch.Tensor:
    """Each matrix's row means and then its column means, of the squared entries."""
    squares = (matrix.square() for matrix in matrices)
    return torch.cat([square.mean(axis) for square in squares for axis in (1, 0)])
