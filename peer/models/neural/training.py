"""The default local update: Adam on the log posterior, with a running empirical Fisher."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from math import exp

import numpy as np
import torch

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.beliefs.tempered import LOG_FISHERS, TEMPERING, Blocks, Tempered
from peer.models.neural.adam import Adam
from peer.models.neural.architecture import Architecture
from peer.models.neural.cost import exchange_in_steps
from peer.models.neural.deflation import deflations_of, observing
from peer.models.neural.encoding import Minibatch, Scaler
from peer.models.neural.flat import FlatModule
from peer.models.neural.local_trainer import Diverged, RoundInput
from peer.models.neural.objective import Objective, minimise
from peer.models.neural.own_optimiser import OwnOptimiser
from peer.models.neural.posterior import NeuralPosterior

_RATE, _VARIANCE_ABOUT_START, _VARIANCE_ABOUT_ZERO = 0.0035, 0.4, 0.07
# A layer whose outputs are normalised cannot blow them up, and learns better with larger steps.
# Such convolutions also gain from more weight decay, where a table's dense layers would underfit.
_NORMALISED_RATE, _NORMALISED_VARIANCE = 0.01, 0.015
_NORMALISERS = torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.GroupNorm
_BETAS = (0.6, 0.99)
_MEASURE_EVERY, _OBSERVE_EVERY = 4, 8  # steps
_FISHER_RENEWAL = 0.7  # the newest round's weight in the moving average
_MOST_SCORED_ROWS = 512
_LEAST_NOISE = 1e-4
_NOISE_RENEWAL = 0.3


@dataclass(frozen=True)
class TrainingOptions:
    rate: float | None  # by default, from the kinds of layer
    batch: int
    prior_variance: float | None  # likewise
    tempering: float
    about_zero: bool  # the prior of weight matrices is centred on zero, not on their start
    noise: float | None = None  # the sd of a numeric target in its own units, if it is known


class TemperedTrainer:
    """A belief's last two statistics are a numeric target's training error and generalisation gap,
    as mean squares. Their sum is the noise: the first alone would shrink as the model overfits.
    """

    def __init__(self, architecture: Architecture, options: TrainingOptions) -> None:
        self.encoding = architecture.encoding
        self._architecture = architecture
        self._options = options
        self._model = model = architecture.build()
        self._initial = model.weights.clone()
        self._has_noise = not (self.encoding.classes or model.job.loss)
        scales = architecture.pretrained
        names = (name for name, each in model.module.named_parameters() if each.requires_grad)
        widths = [scales.get(name, 1.0) for name in names]
        self.has_only_pretrained = 1.0 not in widths
        self._blocks = Blocks.of([each.shape for each in model.parameters], widths)
        self._first_statistics = np.append(model.statistics(), [1.0, 0.0])
        normalised = any(isinstance(each, _NORMALISERS) for each in model.module.modules())
        self._rate = options.rate or (_NORMALISED_RATE if normalised else _RATE)
        self._rate = 1.0 if model.job.optimiser else self._rate
        convolves = any(each.ndim > 2 for each in model.parameters)
        about_zero = _NORMALISED_VARIANCE if normalised and convolves else _VARIANCE_ABOUT_ZERO
        default = about_zero if options.about_zero else _VARIANCE_ABOUT_START
        self._prior_variance = options.prior_variance or default
        self._has_diverged = False
        self.exchange = exchange_in_steps(model, self.encoding.tokens, options.batch)
        self.forget()

    def prior(self) -> Tempered:
        floor = TEMPERING / self._prior_variance
        return Tempered.prior(self._blocks, floor, self._first_statistics)

    def forget(self) -> None:
        # A pretrained tensor's default step is relative to its size, as in Adafactor. Epsilon
        # follows the step times the prior's precision.
        widths, is_given = self._blocks.widths, bool(self._options.rate)
        factors = [(1.0, width**-2) if is_given else (width, 1 / width) for width in widths]
        model, is_own = self._model, bool(self._model.job.optimiser)
        views = model.views(model.weights)
        self._adam = OwnOptimiser(model) if is_own else Adam(views, self._rate, _BETAS, factors)
        self._deflations = {} if is_own else deflations_of(model)
        model.features.clear()
        self._epoch = np.empty(0, np.intp)  # the rows still to come in the current pass
        self._epoch_size = 0

    def load(self, belief: Tempered) -> FlatModule:
        """The module at the belief's mean, until the next round."""
        self._model.weights.copy_(self._model.tensor(belief.displacement)).add_(self._initial)
        self._model.set_statistics(belief.statistics)
        return self._model

    def train(self, belief: Tempered, given: RoundInput) -> Tempered:
        model, rows = self.load(belief), given.rows
        self._adam.rate = self._rate * (1 - given.progress)
        # Adam would scale a site's faint gradient on a class that it lacks up to a full step, and
        # the sites without the class would outvote the one that has it.
        self._adam.bound_second_moments(list(self._pooled_squares(belief)))
        trained = np.delete(np.arange(len(rows)), given.held_out)
        errors = self._errors(belief, given, trained, given.held_out[:_MOST_SCORED_ROWS])
        displacement, fisher = self._descend(given, trained, self._noise(belief, given.scaler))
        # An untrained belief has no Fisher information to average with.
        renewal = _FISHER_RENEWAL if belief.fisher.max() > 1e-20 else 1.0
        learned = replace(
            belief,
            displacement=displacement,
            fisher=belief.fisher + renewal * (fisher.clip(max=exp(LOG_FISHERS[1])) - belief.fisher),
            statistics=np.append(model.statistics(), errors),
        )
        try:
            return learned.unpack(learned.pack())
        except InvalidParcel as error:
            self._rate, self._has_diverged = self._rate / 2, True
            self.forget()
            raise Diverged(str(error)) from error

    def _pooled_squares(self, belief: Tempered) -> Iterator[torch.Tensor]:
        """A batch's mean squared gradient over all sites, as the pooled Fisher implies it."""
        factors = self._model.tensor(belief.fisher).split(list(chain(*self._blocks.shapes)))
        for rows, columns in zip(factors[::2], factors[1::2], strict=True):
            yield torch.outer(rows / rows.mean().clamp(min=1e-30), columns / self._options.batch)

    def _descend(
        self, given: RoundInput, trained: np.ndarray, noise: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The displacement after the round's steps, and the Fisher factors."""
        model, options, adam = self._model, self._options, self._adam
        objective = Objective(model, noise, model.tensor(given.logit_adjustment).float())
        # Counted back from the last step, so that a short round has them too.
        measured = range(given.steps - 1, -1, -_MEASURE_EVERY)
        kept = measured[: (len(measured) + 1) // 2]
        # The prior's gradient is small, so it is added only at measured steps, for all since.
        decay = 1 / (self._prior_variance * given.total_rows) * given.steps / len(measured)
        # With a smaller epsilon the prior alone would make a weight oscillate about its centre. One
        # that stays at its start costs the payload next to nothing.
        adam.epsilon = max(1e-8, (0.1 if options.about_zero else 10) * adam.rate * decay)
        squares = []

        def gradients(numbered: tuple[int, Minibatch]) -> list[torch.Tensor]:
            step, batch = numbered
            with observing(self._deflations.values() if step % _OBSERVE_EVERY == 0 else ()):
                loss = objective.loss(batch)
            found = model.gradients(loss)
            if self._has_diverged and loss.isfinite():  # until then, the check is spared
                objective.check_gradients(found)
            matrices = list(map(torch.Tensor.view, found, self._blocks.shapes))
            if step in kept:
                squares.append(_mean_squares(matrices) * options.batch)
            if step in measured:
                self._add_prior(found, decay)
            for position, deflation in self._deflations.items():
                deflation.apply(matrices[position])
            return found

        batches = (given.scaler.batch(given.rows[at]) for at in self._sample(given, trained))
        minimise(model, adam, enumerate(batches), gradients, given.random)
        fisher = torch.stack(squares).mean(0)
        return (model.weights - self._initial).numpy(force=True), fisher.numpy(force=True)

    def _add_prior(self, gradients: list[torch.Tensor], decay: float) -> None:
        initial = self._model.views(self._initial)
        held = gradients, self._model.parameters, initial, self._blocks.widths
        for gradient, now, start, width in zip(*held, strict=True):
            if not (self._options.about_zero and now.ndim > 1):
                gradient.add_(now.detach() - start, alpha=decay / width**2)
            elif gradient.any():  # an unused layer stays as it is
                gradient.add_(now.detach(), alpha=decay)

    def _sample(self, given: RoundInput, trained: np.ndarray) -> Iterator[np.ndarray]:
        """The positions of each batch's rows, by random reshuffling that runs on across rounds."""
        size = self._options.batch
        for _ in range(given.steps):
            # A batch's squared gradient estimates the Fisher information only if its rows are
            # nearly independent, so a small site draws them with replacement.
            if len(trained) < 8 * size:
                yield given.random.choice(trained, size)
                continue
            if len(self._epoch) < size or self._epoch_size != len(trained):
                self._epoch, self._epoch_size = given.random.permutation(trained), len(trained)
            chosen, self._epoch = self._epoch[:size], self._epoch[size:]
            yield chosen

    @torch.no_grad()
    def _errors(
        self, belief: Tempered, given: RoundInput, trained: np.ndarray, held: np.ndarray
    ) -> np.ndarray:
        """The moving averages of the training error and the generalisation gap, a round on."""

        def squared_error(positions: np.ndarray) -> float:
            batch = given.scaler.batch(given.rows[positions], training=False)
            return 2 * float(Objective(self._model).loss(batch)) / self.encoding.outputs

        errors = belief.statistics[-2:].copy()
        if self._has_noise:
            size = min(len(trained), _MOST_SCORED_ROWS)
            error = squared_error(given.random.choice(trained, size, False))
            errors[0] += _NOISE_RENEWAL * (error - errors[0])
            if len(held):
                errors[1] += _NOISE_RENEWAL * (squared_error(held) - error - errors[1])
        return errors

    def _noise(self, belief: Tempered, scaler: Scaler) -> float:
        if self._model.job.loss:
            return 0.0
        if self._options.noise is not None:
            return max(float(self._options.noise / scaler.scale[-1]) ** 2, _LEAST_NOISE**2)
        error, gap = belief.statistics[-2:]
        return float(max(error + max(gap, 0), _LEAST_NOISE))

    def posterior(self, belief: Tempered, scaler: Scaler) -> NeuralPosterior:
        belief = belief.tempered(self._options.tempering / TEMPERING)
        return NeuralPosterior(
            self._architecture,
            scaler,
            self._model.signature,
            self._model.constants(),
            lambda: belief.expanded(self._initial.numpy(force=True)),
            self._noise(belief, scaler),
        )

    def state(self) -> Parcel:
        return Parcel(arrays=self._model.counters())

    def restore(self, state: Parcel) -> None:
        held = self._model.counters()
        self._model.set_constants(
            {name: state.array(name, each.shape, each.dtype.type) for name, each in held.items()}
        )


def _mean_squares(matrices: list[torch.Tensor]) -> torch.Tensor:
    """Each matrix's row means and then its column means, of the squared entries."""
    squares = (matrix.square() for matrix in matrices)
    return torch.cat([square.mean(axis) for square in squares for axis in (1, 0)])
