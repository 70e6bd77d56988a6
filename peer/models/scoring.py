"""How good a posterior predictive is on rows that it has not seen."""

from __future__ import annotations

import numpy as np

from peer.data.rows import Labels, Rows
from peer.models.design import UnknownLevel, feature_of
from peer.models.neural.fitted import Fitted
from peer.models.neural.job import blaming
from peer.models.posterior import Classes, Numbers, Posterior, Prediction
from peer.models.site_effects.posterior import at_new_site
from peer.models.survival.outcome import concordance
from peer.seeds import generator

_CALIBRATION_BINS = 15
_FIRST_PART = 256
_STANDARD_ERRORS = 2


def score(posterior: Posterior, test: Rows) -> dict[str, float]:
    """Accuracy, NLL and ECE of classes; RMSE, NLL and coverage of 95% intervals for numbers."""
    prediction, test = predict_known(at_new_site(posterior), test)
    if not len(test):
        return {"rows": 0}
    own = _own_scores(posterior, prediction, test)
    if isinstance(prediction, Classes):
        return {"rows": len(test), **_score_classes(prediction, test), **own}
    if "time" in test.roles:
        return {"rows": len(test), "concordance": concordance(prediction.mean, test)}
    return {"rows": len(test), **_score_numbers(prediction, np.asarray(test.target)), **own}


def _own_scores(posterior: Posterior, prediction: Prediction, test: Rows) -> dict[str, float]:
    """A job's, of probabilities and the classes' positions, or of means and the targets."""
    found = {}
    for name, function in (posterior.scores if isinstance(posterior, Fitted) else {}).items():
        if isinstance(prediction, Classes):
            assert isinstance(test.target, Labels)
            given = prediction.probabilities, test.target.positions(prediction.classes)
        else:
            given = prediction.mean, np.asarray(test.target)
        with blaming(f"the job's score {name!r}"):
            found[str(name)] = float(function(*(each.copy() for each in given)))
    return found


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

    The rows are scored in random parts, and it ends early when those so far fall short by more
    than chance would explain. So a pass is exact, and a narrow one may be missed.
    """
    order = generator(0, "screening").permutation(len(test))
    parts: list[tuple[Classes, Labels]] = []
    right = seen = start = 0
    while start < len(test):
        end = min(start + min(max(start, _FIRST_PART), len(test) // 8 + _FIRST_PART), len(test))
        prediction, known = predict_known(posterior, test[order[start:end]])
        assert isinstance(prediction, Classes) and isinstance(known.target, Labels)
        parts.append((prediction, known.target))
        right, seen, start = right + _is_right(prediction, known).sum(), seen + len(known), end
        error = np.sqrt(seen * accuracy * (1 - accuracy) * (1 - end / len(test)))
        if right < accuracy * seen - _STANDARD_ERRORS * error - 1e-9:
            return None
    if not seen:
        return None
    whole = Classes(parts[0][0].classes, np.vstack([each.probabilities for each, _ in parts]))
    truth = Labels(np.concatenate([each.codes for _, each in parts]), parts[0][1].levels)
    scored = Rows({}, truth)
    return {"rows": seen, **_score_classes(whole, scored), **_own_scores(posterior, whole, scored)}


def calibration(prediction: Classes, test: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """In equal bins of probability: the rows, and the events expected and observed.

    Of two classes the event is the modelled one. Of more, it is that the likeliest is right.
    """
    assert isinstance(test.target, Labels)
    if len(prediction.classes) == 2:
        risk, event = prediction.probabilities[:, 1], test.target.positions(prediction.classes) == 1
    else:
        risk, event = prediction.probabilities.max(axis=1), _is_right(prediction, test)
    bins = np.minimum(risk * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    return np.bincount(bins), np.bincount(bins, risk), np.bincount(bins, event)


def _is_right(prediction: Classes, test: Rows) -> np.ndarray:
    assert isinstance(test.target, Labels)
    likeliest = prediction.probabilities.argmax(axis=1)
    return np.asarray(likeliest == test.target.positions(prediction.classes))


def _score_classes(prediction: Classes, test: Rows) -> dict[str, float]:
    assert isinstance(test.target, Labels)
    truth = test.target.positions(prediction.classes)
    given = np.where(truth >= 0, prediction.probabilities[np.arange(len(test)), truth], 0)
    _, expected, observed = calibration(prediction, test)
    return {
        "accuracy": float(_is_right(prediction, test).mean()),
        "nll": float(-np.log(np.maximum(given, 1e-12)).mean()),
        "ece": float(np.abs(expected - observed).sum() / len(test)),
    }


def _score_numbers(prediction: Numbers, truth: np.ndarray) -> dict[str, float]:
    """The NLL is that of a normal with the predictive's mean and sd."""
    errors = truth - prediction.mean
    with np.errstate(all="ignore"):
        nll = np.log(2 * np.pi) / 2 + np.log(prediction.sd) + (errors / prediction.sd) ** 2 / 2
    names = [f"rmse({name})" for name in prediction.targets] or ["rmse"]
    return {
        **dict(zip(names, np.sqrt(np.mean(errors**2, axis=0)).ravel().tolist(), strict=True)),
        "nll": float(nll.mean()),
        "coverage": float(np.mean((prediction.lower <= truth) & (truth <= prediction.upper))),
    }
