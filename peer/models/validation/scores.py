"""The AUC and the calibration of predicted risks, from counts in bins of rising risk."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel

# Each site's rows scored by the fit of all sites, and by that of the other sites.
KINDS = ("apparent", "leave_one_site_out")
_GROUPS = 10


@dataclass(frozen=True)
class Scores:
    bins: np.ndarray  # shape (bins, 2): the rows without the event, and those with it
    groups: np.ndarray  # shape (groups, 3): the same for merged bins, and their summed risk
    within: float = 0.0  # what the order of the rows within their bins adds to the AUC

    @property
    def _shares(self) -> np.ndarray:
        return np.asarray(self.bins / self.bins.sum(axis=0))

    @property
    def _placements(self) -> np.ndarray:
        """For a row of each bin and class, the share of the other class that lies below it."""
        return np.asarray((self._shares.cumsum(axis=0) - self._shares / 2)[:, ::-1])

    @property
    def auc(self) -> float:
        return float(self._shares[:, 1] @ self._placements[:, 1]) + self._correction

    @property
    def _tied(self) -> float:
        """Half the share of the pairs that lie in one bin: the most that their order can add."""
        return float(self._shares.prod(axis=1).sum() / 2)

    @property
    def _correction(self) -> float:
        return min(max(self.within, -self._tied), self._tied)

    @property
    def auc_bound(self) -> float:
        """The most by which the AUC of the rows themselves can differ."""
        return self._tied + abs(self._correction)

    @property
    def auc_sd(self) -> float:
        """DeLong's standard error, which takes the risks as given and the rows as independent."""
        centred = self._placements - (self._shares * self._placements).sum(axis=0)
        variances = (self._shares * centred**2).sum(axis=0)
        return float(np.sqrt(variances @ (1 / np.maximum(self.bins.sum(axis=0) - 1, 1))))

    def as_json(self) -> dict[str, Any]:
        groups = [
            {"rows": round(others + events), "events": round(events), "expected": expected}
            for others, events, expected in self.groups.tolist()
        ]
        measures = {name: getattr(self, name) for name in ("auc", "auc_sd", "auc_bound")}
        return {**measures, "bins": len(self.bins), "calibration": groups}


def grouped(bins: np.ndarray) -> np.ndarray:
    """The first bin of each tenth of the rows."""
    rows = bins.sum(axis=1)
    tenths = (rows.cumsum() - rows / 2) * _GROUPS // rows.sum()
    return np.flatnonzero(np.diff(tenths, prepend=-1))


def pack_scores(validation: Mapping[str, Scores]) -> Parcel:
    packed = Parcel()
    for kind, each in validation.items():
        arrays = {"bins": each.bins, "groups": each.groups}
        packed |= Parcel({"within": each.within}, arrays).under(kind)
    return packed.under("validation")


def unpack_scores(parcel: Parcel) -> dict[str, Scores]:
    parts = {kind: parcel.part("validation").part(kind) for kind in KINDS}
    found = {
        kind: Scores(
            part.array("bins", (None, 2)),
            part.array("groups", (None, 3)),
            part.fact("within", float),
        )
        for kind, part in parts.items()
        if part.arrays
    }
    if not all((each.bins.sum(axis=0) > 0).all() for each in found.values()):
        raise InvalidParcel("the scores lack a class")
    return found
