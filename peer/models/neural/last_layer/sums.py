"""What a site adds at one point of the search, and the calibration that validation rows give."""

from __future__ import annotations

import numpy as np

# Of the logits. The log has a prior sd of a half, so that a few easy rows cannot make it extreme.
TEMPERATURES = np.exp(np.arange(-20, 31) * 0.07)
PLAIN = 20  # where the temperature is 1
_PENALTIES = 2 * np.log(TEMPERATURES) ** 2
# A temperature other than 1 must lower the loss by so many nats, or it may be chance.
_WORTHWHILE = 2.0


def class_terms(logits: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Of logits with a column for each row: their gradients, the loss by class, the curvature."""
    places = targets, np.arange(len(targets))
    logits = logits - logits.max(0)
    # Subnormal probabilities would be slow.
    chances = np.exp(np.maximum(logits, -40))
    chances /= (sums := chances.sum(0))
    losses = np.bincount(targets, np.log(sums) - logits[places], len(logits))
    curvature = float((chances * (1 - chances)).sum() / len(logits))
    chances[places] -= 1
    return chances, losses, curvature


def number_terms(outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """As `class_terms`, for half the squared error."""
    errors = outputs - targets.reshape(len(targets), len(outputs)).T
    return errors, np.square(errors).sum(1) / 2, float(len(targets))


def class_scores(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The rows that are right, and then the loss at each temperature."""
    logits = logits - logits.max(0)
    own = logits[targets, np.arange(len(targets))]
    spread = np.exp(logits / TEMPERATURES[:, None, None]).sum(1)
    losses = np.log(spread).sum(1) - own.sum() / TEMPERATURES
    return np.append((logits.argmax(0) == targets).sum(), losses)


def number_scores(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Each output's squared error."""
    return 2 * number_terms(outputs, targets)[1]


def least_loss(scores: np.ndarray) -> float:
    """Of the total of `class_scores`, whatever the temperature."""
    return float((scores[1:] + _PENALTIES).min())


def temperature_of(scores: np.ndarray) -> tuple[float, float]:
    """Temperature scaling, from the total of `class_scores`. Also returns the loss there."""
    losses = scores[1:]
    at = int((losses + _PENALTIES).argmin())
    at = at if losses[PLAIN] - losses[at] > _WORTHWHILE else PLAIN
    return float(TEMPERATURES[at]), float(losses[at])


def noise_of(residual: np.ndarray, scores: np.ndarray, rows: float) -> np.ndarray:
    """The noise of new rows, from that of the rows fitted and the total of `number_scores`.

    A body can learn its rows' noise, which only validation rows show. They are few, so their excess
    is shrunk by a few times its sampling variance, as in James and Stein's estimator.
    """
    excess = np.log(np.maximum(scores / max(rows, 1) / residual, 1))
    return np.asarray(residual * np.exp(excess - 6 / max(rows, 1) / (excess + 1e-30)).clip(1))
