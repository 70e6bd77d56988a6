"""Draws of a network's outputs under a mean-field posterior.

The draws are the same for every row and every call, so a row's prediction depends on nothing else.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import pi, sqrt

import numpy as np
import torch

from peer.beliefs.meanfield import MeanField
from peer.models.neural.flat import FlatModule
from peer.seeds import generator

DRAWS = 16
_RANK = 12


def _normal_pairs(size: int) -> Iterator[torch.Tensor]:
    """Antithetic pairs: each draw is followed by its negative, which cancels first-order error."""
    random = generator(0, "predictive")
    for _ in range(DRAWS // 2):
        draw = torch.from_numpy(random.standard_normal(size, np.float32))
        yield from (draw, -draw)


class WeightDraws:
    """For any module: one pass over the rows for each draw of all the weights."""

    def __init__(self, model: FlatModule, belief: MeanField) -> None:
        self._model = model
        self._mean = model.tensor(belief.mean)
        self._sd = model.tensor(belief.precision).rsqrt_()
        model.set_statistics(belief.statistics)

    def weights(self) -> np.ndarray:
        """Shape (draws, weights)."""
        noise = torch.stack(list(_normal_pairs(len(self._mean))))
        return torch.addcmul(self._mean.cpu(), self._sd.cpu(), noise).numpy()

    @torch.no_grad()
    def outputs(self, batches: Sequence[np.ndarray]) -> torch.Tensor:
        """Shape (draws, rows, outputs)."""
        draws, model = [], self._model
        for noise in _normal_pairs(len(self._mean)):
            torch.addcmul(self._mean, self._sd, noise.to(self._sd.device), out=model.weights)
            draws.append(torch.cat([model.outputs(batch) for batch in batches]))
        return torch.stack(draws).cpu()


class OutputDraws:
    """For one hidden ReLU layer, at little more than the cost of one pass.

    Moment propagation: given a row, the hidden units are independent rectified Gaussians, so each
    output's mean and variance have a closed form. By the central limit theorem an output, which
    sums hundreds of them, is drawn as a Gaussian.
    """

    def __init__(self, belief: MeanField, inputs: int, hidden: int, outputs: int) -> None:
        def layers(vector: torch.Tensor) -> list[torch.Tensor]:
            sizes = [hidden * inputs, hidden, outputs * hidden, outputs]
            first, first_bias, second, second_bias = vector.split(sizes)
            return [first.view(hidden, -1).T, first_bias, second.view(outputs, -1).T, second_bias]

        self._mean = layers(torch.tensor(belief.mean))
        self._variance = layers(torch.from_numpy(1 / belief.precision))
        self._first_variance = _thin_factors(self._variance[0])
        self._second_moment = self._mean[2].square() + self._variance[2]
        noise = torch.stack(list(_normal_pairs(outputs)))
        self._noise = (noise / noise.square().mean(0).sqrt())[:, None, :]

    def outputs(self, batches: Sequence[np.ndarray | torch.Tensor]) -> torch.Tensor:
        """Shape (draws, rows, outputs)."""
        means, variances = zip(*map(self._moments, batches), strict=True)
        return torch.addcmul(torch.cat(means), torch.cat(variances).sqrt(), self._noise)

    def _moments(self, batch: np.ndarray | torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = torch.as_tensor(batch).flatten(1).float()
        mean, variance = torch.addmm(self._mean[1], inputs, self._mean[0]), inputs.square()
        for factor in self._first_variance:
            variance = variance @ factor
        variance = variance.clamp_(min=0).add_(self._variance[1])
        # In units of sqrt(2) sd, where the error function has its plain form. Beyond 4 a unit is
        # simply on or off, and the tails would be subnormal numbers, which are slow.
        width = variance.mul(2).sqrt_()
        z = torch.div(mean, width).clamp_(-4, 4)
        on = torch.erf(z).add_(1).mul_(0.5)
        density = z.square_().neg_().exp_().mul_(width).mul_(0.5 / sqrt(pi))
        first = density.addcmul_(mean, on)
        spread = variance.mul_(on).addcmul_(mean.sub_(first), first).clamp_(min=0)
        output_mean = torch.addmm(self._mean[3], first, self._mean[2])
        output_variance = torch.addmm(self._variance[3], spread, self._second_moment)
        return output_mean, output_variance.addmm_(first.square_(), self._variance[2])


def _thin_factors(matrix: torch.Tensor) -> list[torch.Tensor]:
    """Two thin factors if their product is within 2% of every entry, and else the matrix itself.

    Variances of the form 1 / (floor + row factor x column factor) have a low numerical rank.
    """
    if min(matrix.shape) < 8 * _RANK:
        return [matrix]
    # Column subset selection: a few columns, evenly spaced in their log sums, span the others.
    logs, order = matrix.sum(0).log().sort()
    marks = torch.searchsorted(logs, torch.linspace(float(logs[0]), float(logs[-1]), _RANK))
    scale = matrix[:, order[-1], None]
    basis = torch.linalg.qr(matrix[:, order[marks.clamp(max=len(order) - 1)]] / scale).Q
    left, right = basis * scale, (basis / scale).T @ matrix
    error = (right.T @ left.T).div_(matrix.T).sub_(1).abs_().max()
    return [left, right] if error < 0.02 else [matrix]
