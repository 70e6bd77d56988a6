"""What a model must do for every row to be counted once. Implement this to bring your own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from peer.beliefs.parcel import Parcel
from peer.data.rows import Rows
from peer.models.posterior import Posterior
from peer.totals.double_double import DoubleDouble
from peer.totals.records import addends_of, check_records, to_record, total_of


class Evidence(NamedTuple):
    """What one site's rows say. `header` describes `values`, which start with the row count."""

    header: str
    values: np.ndarray


# The values of many sites, one site a row, under the header that they share.
Groups = Mapping[str, np.ndarray]


class Comparable(Protocol):
    def summary(self) -> Parcel:
        """The means and variances that neighbours rank this agent by."""

    def kl(self, summary: Parcel) -> float | None:
        """KL(own || theirs), or None if it cannot be computed. Raises InvalidParcel."""


@dataclass(frozen=True)
class Fit:
    posterior: Posterior
    belief: Comparable
    quality: Mapping[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()  # why it leaves out some sites' rows, and how to mend that

    def base(self) -> Fit:
        """Without the fields that a model's own kind of fit adds."""
        return Fit(self.posterior, self.belief, self.quality, self.notes, self.problems)


class EvidenceModel(Protocol):
    """To predict from a saved result, a user's model also needs `unpack(parcel) -> Posterior`."""

    def add(self, rows: Rows) -> None:
        """Takes more of this site's rows; never none."""

    def evidence(self, others: Groups) -> Evidence:
        """For all the rows added. A model that is not conjugate expands against `others`."""

    def is_stale(self, fit: Fit) -> bool:
        """Whether `evidence` should be made again, now that the posterior is `fit`."""

    def check(self, header: str, values: np.ndarray) -> None:
        """Raises InvalidParcel for a group that `fit` could not use. Its numbers are finite."""

    def fit(self, groups: Groups) -> Fit | None:
        """The prior, applied once, and the evidence of at least one site."""


class Addend(NamedTuple):
    """A vector that adds to other sites' under the same header. It starts with the row count."""

    header: str
    values: DoubleDouble


# The sum of the sites' addends under each header.
Totals = Mapping[str, DoubleDouble]


class TotalModel(Protocol):
    """An `EvidenceModel` that sees only sums over sites, so that masks could hide the addends."""

    def add(self, rows: Rows) -> None: ...

    def addend(self, others: Totals) -> Addend: ...

    def is_stale(self, fit: Fit) -> bool: ...

    def check(self, header: str, addends: np.ndarray) -> None:
        """Of open addends, rounded to float64, one site a row."""

    def fit(self, totals: Totals) -> Fit: ...


class OpenTotals:
    """The `EvidenceModel` in which each site publishes its addend as its record."""

    def __init__(self, model: TotalModel) -> None:
        self.model = model

    def add(self, rows: Rows) -> None:
        self.model.add(rows)

    def is_stale(self, fit: Fit) -> bool:
        return self.model.is_stale(fit)

    def evidence(self, others: Groups) -> Evidence:
        header, addend = self.model.addend(_totals(others))
        return Evidence(header, to_record(addend))

    def check(self, header: str, values: np.ndarray) -> None:
        self.model.check(header, addends_of(values).high)
        check_records(values)

    def fit(self, groups: Groups) -> Fit:
        return self.model.fit(_totals(groups))


def _totals(groups: Groups) -> Totals:
    return {header: total_of(records) for header, records in groups.items()}
