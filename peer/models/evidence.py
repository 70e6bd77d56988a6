"""What a model must do for every row to be counted once. Implement this to bring your own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from peer.beliefs.parcel import Parcel
from peer.data.rows import Rows
from peer.models.posterior import Posterior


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
