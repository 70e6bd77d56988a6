"""L-BFGS over totals, with the prior's precision from the marginal likelihood (MacKay's updates).

The weights have a row for each output, and are measured from the prior's centre. The objective is
the sum over outputs of loss / noise + precision x |weights|^2 / 2. The history holds the rows' own
gradients alone, so it stays valid when the noise or the prior changes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from peer.beliefs.meanfield import bounded
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.models.neural.last_layer.low_rank import Inverse, LowRank

_MEMORY = 10
_MOST_FAILURES = 5
# The next step's gain for each well-determined weight, in nats, below which the prior is updated.
_NEARLY = 0.03
_PRECISIONS = (1e-6, 1e8)
_LEAST_NOISE = 1e-8
_LARGEST = 1e30


@dataclass(frozen=True)
class Evaluation:
    """The totals at `point`. Those of different `rows` cannot be compared."""

    point: np.ndarray
    gradient: np.ndarray
    losses: np.ndarray  # by output
    rows: int
    curvature: float  # the loss's mean second derivative in an output


@dataclass(frozen=True)
class Problem:
    """`products` are of `rows` rows. A `precision` or `noise` that is given is not learned."""

    products: LowRank
    rows: int
    is_numeric: bool
    precision: float | None
    noise: np.ndarray | None


def prior_of(precision: float, size: int) -> np.ndarray:
    """The bias comes last, with a feature of 1 / sqrt(width), and has a prior sd of 10."""
    return np.append(np.full(size - 1, precision), 0.01 / (size - 1))


@dataclass(frozen=True)
class Lbfgs:
    problem: Problem
    precision: np.ndarray  # by output, like `noise`
    noise: np.ndarray
    history: tuple[Evaluation, ...] = ()
    failures: int = 0  # evaluations since the best one

    @property
    def best(self) -> Evaluation:
        return self.history[-1 - self.failures]

    def including(self, new: Evaluation) -> Lbfgs:
        failed = False
        if self.history and self.best.rows == new.rows:
            # The margin is for the rounding of the totals.
            failed = self._objective(new) > self._objective(self.best) * (1 + 1e-6)
        history = (*self.history[-_MEMORY:], new)
        return replace(self, history=history, failures=self.failures + 1 if failed else 0)

    @property
    def is_stuck(self) -> bool:
        return self.failures >= _MOST_FAILURES

    def next_point(self) -> np.ndarray:
        return np.asarray(self.best.point + self._direction / 3**self.failures, np.float32)

    @property
    def gain(self) -> float:
        """Half the squared Newton decrement, for each weight that the rows determine."""
        decrement = -np.vdot(self._direction, self._gradient(self.best.gradient, self.best.point))
        return float(decrement / 2 / max(self._determined.sum(), 1))

    def retuned(self) -> Lbfgs:
        """With the prior and the noise that the marginal likelihood prefers near the best point."""
        problem, best, determined = self.problem, self.best, self._determined
        precision, noise = self.precision, self.noise
        if problem.is_numeric and problem.noise is None:
            degrees = np.maximum(best.rows - determined, 1)
            noise = np.maximum(2 * best.losses / degrees, _LEAST_NOISE)
        if problem.precision is None and self.gain < _NEARLY:
            squares = np.square((best.point + self._direction)[:, :-1]).sum(1)
            if not problem.is_numeric:
                determined, squares = determined.sum(), squares.sum()
            wanted = np.clip(determined / (squares + 1e-30), precision / 10, precision * 10)
            precision = wanted.clip(*_PRECISIONS)
        return replace(self, precision=precision, noise=noise)

    @cached_property
    def _priors(self) -> np.ndarray:
        return np.array([prior_of(each, self.best.point.shape[1]) for each in self.precision])

    def _objective(self, at: Evaluation) -> float:
        return float((at.losses / self.noise).sum() + (self._priors * at.point**2).sum() / 2)

    def _gradient(self, of_rows: np.ndarray, point: np.ndarray) -> np.ndarray:
        return np.asarray(of_rows / self.noise[:, None] + self._priors * point)

    @cached_property
    def _covariances(self) -> list[Inverse]:
        """By Laplace's approximation, with a Kronecker-factored Hessian. Classes share one."""
        times = self.best.curvature * self.best.rows / self.problem.rows / self.noise
        groups = range(len(times) if self.problem.is_numeric else 1)
        return [self.problem.products.inverse(times[at], self._priors[at]) for at in groups]

    @cached_property
    def _determined(self) -> np.ndarray:
        """By output, how many weights the rows determine and not the prior."""
        variances = np.array([each.diagonal() for each in self._covariances])
        return np.asarray((1 - self._priors * variances)[:, :-1].sum(1))

    def _preconditioned(self, vectors: np.ndarray) -> np.ndarray:
        parts = np.split(vectors, len(self._covariances))
        return np.vstack([each.times(p) for each, p in zip(self._covariances, parts, strict=True)])

    @cached_property
    def _direction(self) -> np.ndarray:
        """The two-loop recursion."""
        pairs = []
        for one, other in pairwise(self.history):
            step = other.point.astype(float) - one.point
            change = self._gradient(other.gradient.astype(float) - one.gradient, step)
            if one.rows == other.rows and (curvature := np.vdot(step, change)) > 0:
                pairs.append((step, change, curvature))
        direction, shares = -self._gradient(self.best.gradient, self.best.point), []
        for step, change, curvature in reversed(pairs):
            shares.append(np.vdot(step, direction) / curvature)
            direction -= shares[-1] * change
        direction = self._preconditioned(direction)
        if pairs:
            _, change, curvature = pairs[-1]
            direction *= curvature / np.vdot(change, self._preconditioned(change))
        for step, change, curvature in pairs:
            direction += (shares.pop() - np.vdot(change, direction) / curvature) * step
        return direction

    def pack(self) -> Parcel:
        """Each evaluation has arrays of its own, so a neighbour need not be sent them twice."""
        scalars = [[each.rows, each.curvature, *each.losses] for each in self.history]
        arrays = {
            "precision": self.precision,
            "noise": self.noise,
            "scalars": np.reshape(scalars, (-1, 2 + len(self.noise))),
        }
        for at, each in enumerate(self.history):
            arrays |= {f"point{at}": each.point, f"gradient{at}": each.gradient}
        return Parcel({"failures": self.failures}, arrays)

    @classmethod
    def unpack(cls, parcel: Parcel, problem: Problem, shape: tuple[int, int]) -> Lbfgs:
        def matrix(name: str) -> np.ndarray:
            return bounded(parcel, name, shape, -_LARGEST, _LARGEST)

        scalars = bounded(parcel, "scalars", (None, 2 + shape[0]), 0, _LARGEST, np.float64)
        history = tuple(
            Evaluation(matrix(f"point{at}"), matrix(f"gradient{at}"), row[2:], int(row[0]), row[1])
            for at, row in enumerate(scalars)
        )
        if not 0 <= (failures := parcel.fact("failures", int)) < max(min(len(history), _MEMORY), 1):
            raise InvalidParcel("a search has no best point")
        precision, noise = (
            bounded(parcel, name, shape[:1], 1 / _LARGEST, _LARGEST, np.float64)
            for name in ("precision", "noise")
        )
        return cls(problem, precision, noise, history, failures)
