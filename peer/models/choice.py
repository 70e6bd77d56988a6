"""The model that suits a target, for when the user names none."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np

from peer.catalogue import model_class
from peer.data.codings import few_values
from peer.data.rows import Labels, Rows
from peer.errors import BaygoError
from peer.models.model import Model

# All that `choose_model` can give.
CHOICES = ("linear", "logistic", "poisson", "mlp")

# Larger whole numbers are more often measurements, such as ages, than counts.
_LARGEST_MEDIAN = 10
# A target is no count if it departs from Poisson's law by more than this many standard errors.
# One site can answer for all if it has the rows to show that it is well within that.
_DEPARTS, _WELL_WITHIN, _ENOUGH_ROWS = 2.5, 1.8, 100


def models_for_numbers(has_noise: bool, is_exact: Callable[[Model], bool]) -> tuple[str, ...]:
    """A known noise implies a measurement, and only an exact algorithm fits counts."""
    if has_noise:
        return ("linear",)
    return ("linear", "logistic", *["poisson"] * is_exact(model_class("poisson").of({})))


def choose_model(
    sites: Sequence[Rows],
    numeric: Collection[str] = ("linear", "logistic", "poisson"),
    dealt: bool = False,
    alone: bool = False,
) -> tuple[str, str]:
    """The model, and what about the target decided it. `numeric` are the models open to a number.

    `dealt`: the sites are arbitrary shares of one table. `alone`: other sites choose on their own.
    """
    arrays = (isinstance(each, np.ndarray) and each.ndim > 1 for each in sites[0].features.values())
    if sites[0].store or any(arrays):
        return "mlp", "is predicted from images or other arrays"
    if isinstance(sites[0].target, np.ndarray) and sites[0].target.ndim > 1:
        return "mlp", "is one of several targets"
    if isinstance(sites[0].target, Labels):
        return "logistic", "is categorical"
    if "logistic" in numeric and (classes := two_classes(sites)):
        return "logistic", f"is {classes[0]} or {classes[1]}"
    targets = [np.asarray(rows.target) for rows in sites if len(rows)]
    if "poisson" not in numeric or not targets:
        return "linear", "is a number"
    targets = [np.concatenate(targets)] if dealt else targets
    # If all sites would choose alike alone, that is the choice, as with separate agents.
    departures = [departure_from_counts(each) for each in targets]
    clear = max(departures) < _WELL_WITHIN and min(map(len, targets)) >= _ENOUGH_ROWS
    possible = min(departures) < _DEPARTS
    constant = few_values(targets[0]) is not None and not (targets[0] % 1).any()
    if alone and not clear and (possible or constant):
        raise BaygoError(
            "one site's rows cannot show which model suits the target: give `init` --model "
            "linear, logistic or poisson, or put `model` in every site's network file"
        )
    if clear or (possible and departure_from_counts(np.concatenate(targets)) < _DEPARTS):
        return "poisson", "holds small counts"
    return "linear", "is a number"


def two_classes(sites: Sequence[Rows]) -> tuple[str, ...]:
    """The two values of a numeric target that has no others, lowest first; otherwise none."""
    found: set[str] = set()
    for rows in sites:
        if isinstance(rows.target, Labels) or (values := few_values(rows.target)) is None:
            return ()
        found.update(values)
    # A site may have had no event, or nothing but events.
    if found and found <= {"0", "1"}:
        return "0", "1"
    repeated = sum(map(len, sites)) > 2
    return tuple(sorted(found, key=float)) if len(found) == 2 and repeated else ()


def departure_from_counts(values: np.ndarray) -> float:
    """How far values are from any mixture of Poisson counts, in standard errors.

    Such a mixture has a variance of at least its mean, a tail to the right, and no ceiling. A
    rating lacks one of the three, also where its scale starts at 0.
    """
    if values.min() != 0 or (values % 1).any() or np.median(values) > _LARGEST_MEDIAN:
        return np.inf
    rows, mean, top = len(values), float(values.mean()), float(values.max())
    if not mean:
        return 0.0
    narrow = (1 - float(values.var()) / mean) / np.sqrt(2 / rows)
    # A mixture's factorial moments have m3 m1 >= m2^2, by Cauchy-Schwarz. The delta method gives
    # the error, which is at least that under a single Poisson law.
    pairs = values * (values - 1.0)
    rate = float(pairs.mean()) / mean
    excess = pairs * (values - 2) - 2 * rate * pairs + rate**2 * values
    error = np.sqrt(max(float(excess.var()), 6 * mean**3 + 2 * mean**4) / rows)
    # The rows that p(k + 1) = p(k) rate / (k + 1) expects above the top, where there are none.
    above = np.count_nonzero(values == top) * max(rate, mean) / (top + 1)
    return float(max(narrow, -excess.mean() / error, np.sqrt(2 * above)))
