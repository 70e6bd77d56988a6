"""How good a posterior predictive is on rows that it has not seen."""

from __future__ import annotations

import numpy as np

from peer.data.rows import Labels, Rows
from peer.models.design import UnknownLevel, feature_of
from peer.models.posterior import Classes, Numbers, Posterior, Prediction
from peer.seeds import generator

_CALIBRATION_BINS = 15


def score(posterior: Posterior, test: Rows) -> dict[str, float]:
    """Accuracy, NLL and ECE of classes; RMSE, NLL and coverage of 95% intervals for numbers."""
    prediction, test = predict_known(posterior, test)
    if not len(test):
        return {"rows": 0}
    if isinstance(prediction, Classes):
        return {"rows": len(test), **_score_classes(prediction, test)}
    return {"rows": len(test), **_score_numbers(prediction, np.asarray(test.target))}


def predict_known(posterior: Posterior, rows: Rows) -> tuple[Prediction, Rows]:
    """Leaves out the rows with a level that the model has never seen."""
    try:
        return posterior.predict(rows), rows
    except UnknownLevel as unknown:
        column = feature_of(rows, unknown.column)
        assert isinstance(column, Labels)
        return predict_known(posterior, rows[column.positions(unknown.known) >= 0])


def reaches(posterior: Posterior, test: Rows, accuracy: float) -> dict[str, float] | None:
    """The scores on the whole test set, if its accuracy is at least `accuracy`.

    Random samples come first, and end it early when they fall two standard errors short.
    """
    order = generator(0, "screening").permutation(len(test))
    for size in (256, 1024, 3072):
        if 2 * size < len(test):
            found = score(posterior, test[order[:size]]).get("accuracy", 0.0)
            if found < accuracy - 2 * np.sqrt(accuracy * (1 - accuracy) / size):
                return None
    scores = score(posterior, test)
    return scores if scores.get("accuracy", 0.0) >= accuracy else None


def calibration(prediction: Classes, test: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """In equal bins of confidence: the rows, their summed confidence, and how many were right."""
    assert isinstance(test.target, Labels)
    confidence = prediction.probabilities.max(axis=1)
    right = prediction.probabilities.argmax(axis=1) == test.target.positions(prediction.classes)
    bins = np.minimum(confidence * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    return np.bincount(bins), np.bincount(bins, confidence), np.bincount(bins, right)


def _score_classes(prediction: Classes, test: Rows) -> dict[str, float]:
    assert isinstance(test.target, Labels)
    truth = test.target.positions(prediction.classes)
    given = np.where(truth >= 0, prediction.probabilities[np.arange(len(test)), truth], 0)
    _, confidence, right = calibration(prediction, test)
    return {
        "accuracy": float(right.sum() / len(test)),
        "nll": float(-np.log(np.maximum(given, 1e-12)).mean()),
        "ece": float(np.abs(confidence - right).sum() / len(test)),
    }


def _score_numbers(prediction: Numbers, truth: np.ndarray) -> dict[str, float]:
    """The NLL is that of a normal with the predictive's mean and sd."""
    errors = truth - prediction.mean
    with np.errstate(all="ignore"):
        nll = np.log(2 * np.pi) / 2 + np.log(prediction.sd) + (errors / prediction.sd) ** 2 / 2
    return {
        "rmse": float(np.sqrt(np.mean(errors**2))),
        "nll": float(nll.mean()),
        "coverage": float(np.mean((prediction.lower <= truth) & (truth <= prediction.upper))),
    }
