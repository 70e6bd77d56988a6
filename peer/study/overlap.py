"""The guard on two studies over nearly the same sites, whose totals differ by the others' sums."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from peer.data.values import key
from peer.errors import BaygoError, Declined
from peer.study.register import Dossier
from peer.study.study import Study


class Scope(NamedTuple):
    """The data set, columns and sites of a study. None stands for any data set or column."""

    name: str
    data_set: str | None
    columns: Collection[str] | None
    alone: Mapping[str, bool]  # each site whose sums are out, and whether it needs no mask

    @classmethod
    def of(cls, dossier: Dossier, removed: Collection[str]) -> Scope:
        study, sites = dossier.submission, set[str]()
        if not (study.is_masked and dossier.awaited(removed)):
            with suppress(BaygoError):
                sites = set(dossier.agreement(removed).sites)
        answers = dossier.answers.items()
        alone = {n: each.reading.alone for n, each in answers if each.reading and n in sites}
        return cls(study.name, study.data_set, study.columns, alone)

    @classmethod
    def of_founding(cls, study: Study, alone: Mapping[str, bool]) -> Scope:
        schema = study.schema
        named = (schema.target or "", *schema.derivation.inputs, *(schema.features or ()))
        return cls(study.name, None, named, alone)

    def shares_columns(self, other: Scope) -> bool:
        if self.data_set and other.data_set and self.data_set != other.data_set:
            return False
        if not (self.columns and other.columns):
            return True
        return not set(map(key, self.columns)).isdisjoint(map(key, other.columns))

    def require_safe_beside(self, other: Scope, me: str) -> None:
        """Raises Declined if a site whose rows cannot pass alone is in just one of the two."""
        if self.alone.keys().isdisjoint(other.alone) or not self.shares_columns(other):
            return
        gone = sorted(n for n, alone in other.alone.items() if not alone and n not in self.alone)
        if gone and me in other.alone:
            raise Declined(
                f"{me} declines: the sums of the study {other.name}, less this one's, would show "
                f"rows of {', '.join(gone):.300}, which cannot pass the guard alone. Submit it "
                "again once they can take part"
            )
        # Only the site that is new to this study declines, so that the others can go on.
        if me not in other.alone and not self.alone.get(me, True):
            raise Declined(
                f"{me} declines: its rows cannot pass the guard alone, and this study's sums, less "
                f"those of the study {other.name}, would show them. Add rows, or use fewer columns"
            )
