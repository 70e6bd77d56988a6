"""A prediction for every row of a table, from a saved result or a live agent alike."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from peer.data.columns import Columns
from peer.data.formulas.derivation import Derivation
from peer.data.rows import Labels, Rows
from peer.data.values import key, quoted
from peer.errors import BaygoError
from peer.models.design import UnknownLevel, feature_of
from peer.models.posterior import Classes, Overflow, Posterior, Prediction, arrays_of, spread


@dataclass(frozen=True)
class Answer:
    """`prediction` has NaN for the rows that cannot be predicted, and `notes` say why."""

    prediction: Prediction
    missing: tuple[str, ...] = ()  # members whose data the posterior lacks
    notes: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()  # why rows of some site do not count in the posterior
    files: tuple[str, ...] = ()  # of a folder of images, each row's

    def columns(self) -> dict[str, np.ndarray]:
        """`mean`, `sd`, `lower` and `upper`; or the likeliest `class` and each `p(CLASS)`.

        Then `novelty`, and `unfamiliar` as 0 or 1. Both are NaN if the model cannot tell. Several
        targets have `mean(TARGET)` and so on, and images have their `file` last.
        """
        arrays = arrays_of(self.prediction)
        novelty = arrays.pop("novelty", np.full(len(next(iter(arrays.values()))), np.nan))
        marks = {"novelty": novelty, "unfamiliar": np.where(np.isnan(novelty), np.nan, novelty > 1)}
        marks |= {"file": np.array(self.files, object)} if self.files else {}
        if not isinstance(self.prediction, Classes):
            targets = enumerate(self.prediction.targets)
            named = {f"{n}({name})": a[:, at] for at, name in targets for n, a in arrays.items()}
            return (named or arrays) | marks
        classes, probabilities = self.prediction.classes, self.prediction.probabilities
        chosen = np.where(np.isnan(probabilities[:, 0]), -1, probabilities.argmax(axis=1))
        return {
            "class": np.array([*classes, None], dtype=object)[chosen],
            **{f"p({name})": probabilities[:, at] for at, name in enumerate(classes)},
            **marks,
        }

    def over(self, usable: np.ndarray) -> Answer:
        """From the complete rows of a table to all of them."""
        blank = np.flatnonzero(~usable)
        notes = (f"No prediction for {_rows(blank)}: a value is missing.",) if len(blank) else ()
        return replace(self, prediction=spread(self.prediction, usable), notes=notes + self.notes)


def input_columns(columns: Columns, posterior: Posterior | None = None) -> Columns:
    """What to read of a table to predict. Some agents see only a few of the network's columns."""
    if columns.derives:
        columns = replace(columns, where=None, row_weights=None, event=None, predicting=True)
        if columns.formula:
            roles = {role: name for role, (name, _) in Derivation(columns).roles.items()}
            return replace(columns, target=None, site=None, roles=roles)
    features = getattr(posterior, "features", columns.features)
    kept = {key(name) for name in features or ()}
    return replace(
        columns,
        target=None,
        site=None,
        roles={},
        features=features,
        categorical=tuple(name for name in columns.categorical or () if key(name) in kept),
        yes_no=tuple(name for name in columns.yes_no if key(name) in kept),
    )


def answer(posterior: Posterior, rows: Rows, level: float, missing: tuple[str, ...] = ()) -> Answer:
    """A row with a level that the model has never seen is left blank: any guess could mislead."""
    if not 0 < level < 1:
        raise BaygoError(f"the level must be between 0 and 1, such as 0.95, not {level:g}")
    known = np.ones(len(rows), dtype=bool)
    notes: list[str] = []
    while True:
        try:
            with np.errstate(all="ignore"):
                prediction = posterior.predict(rows if known.all() else rows[known], level)
                prediction = spread(widened(prediction), known)
            if prediction.novelty is not None and (far := int((prediction.novelty > 1).sum())):
                notes.append(f"Unfamiliar: {_count(far)}, far from the rows learned from.")
            return Answer(prediction, missing, tuple(notes))
        except UnknownLevel as unknown:
            column = feature_of(rows, unknown.column)
            assert isinstance(column, Labels)
            strange = known & (column.positions(unknown.known) < 0)
            levels = [quoted(column.levels[code]) for code in np.unique(column.codes[strange])]
            notes.append(
                f"No prediction for {_count(int(strange.sum()))}: the model has learned from no "
                f"rows in which {quoted(unknown.column)} is {_some(levels, ' or ')}."
            )
            known &= ~strange
        except Overflow as overflow:
            extreme = np.flatnonzero(known)[overflow.rows]
            notes.append(
                f"No prediction for {_count(len(extreme))}: so far from the rows learned from that "
                "the network overflows."
            )
            known[extreme] = False


def widened(prediction: Prediction) -> Prediction:
    """Takes the confidence out of unfamiliar rows, whose novelty v is above 1.

    Their sd and their interval grow v times: a bend that the model has missed errs as the square
    of the distance, too. Their probabilities keep the weight 1 / v, and the rest is shared evenly.
    """
    if prediction.novelty is None or not (far := prediction.novelty > 1).any():
        return prediction
    factor = np.where(far, prediction.novelty, 1)
    if isinstance(prediction, Classes):
        trust = 1 / factor[:, None]
        mixed = trust * prediction.probabilities + (1 - trust) / len(prediction.classes)
        return replace(prediction, probabilities=mixed)
    if prediction.targets:
        far, factor = far[:, None], factor[:, None]
    # The interval of a small count may be a single number.
    half_width = np.fmax((prediction.upper - prediction.lower) / 2, prediction.sd)
    margin = np.where(far, (factor - 1) * half_width, 0)
    lower, upper = prediction.lower - margin, prediction.upper + margin
    if prediction.support != "real":
        lower = lower.clip(0)
    if prediction.support == "counts":
        lower, upper = np.floor(lower), np.ceil(upper)
    return replace(prediction, sd=prediction.sd * factor, lower=lower, upper=upper)


def _count(rows: int) -> str:
    return f"{rows:,} row{'s' * (rows != 1)}"


def _rows(positions: np.ndarray) -> str:
    return f"{_count(len(positions))} ({_some([str(at + 1) for at in positions[:6]], ', ')})"


def _some(names: list[str], between: str) -> str:
    return between.join(names[:5] + ["..."] * (len(names) > 5))
