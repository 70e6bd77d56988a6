"""The result of social learning at an agent: its own classifier, and the joint decisions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows
from peer.errors import BaygoError
from peer.models.design import feature_of
from peer.models.posterior import Estimate, Posterior, Prediction, unpack_posterior

Patch = tuple[tuple[int, int], tuple[int, int]]


@dataclass(frozen=True)
class FeatureView:
    """The columns that an agent sees and, of images among them, the patch."""

    features: tuple[str, ...]
    patch: Patch | None = None

    def of(self, rows: Rows) -> Rows:
        seen = {}
        for name in self.features:
            try:
                seen[name] = column = feature_of(rows, name)
            except KeyError:
                raise BaygoError(f"there is no feature {name!r}") from None
            if self.patch and isinstance(column, np.ndarray) and column.ndim > 2:
                (top, bottom), (left, right) = self.patch
                height, width = column.shape[-2:]
                if not (top < bottom <= height and left < right <= width):
                    raise BaygoError(
                        f"the patch {top}:{bottom} {left}:{right} is not within {name}, "
                        f"which is {height} by {width}"
                    )
                seen[name] = np.ascontiguousarray(column[..., top:bottom, left:right])
        return Rows(seen, rows.target)


@dataclass(frozen=True)
class Decisions:
    """`predict` is the agent's own classifier, row by row: it needs no neighbours.

    `chosen` holds a position in `classes` for each observation, or -1 where the agent was away
    or had no reason to prefer one.
    """

    classifier: Posterior | None
    feature_view: FeatureView
    classes: tuple[str, ...]
    chosen: np.ndarray

    @property
    def decisions(self) -> list[str | None]:
        return [self.classes[each] if each >= 0 else None for each in self.chosen.tolist()]

    @property
    def features(self) -> tuple[str, ...]:
        return self.feature_view.features

    @property
    def needs_factory(self) -> bool:
        return bool(getattr(self.classifier, "needs_factory", False))

    def with_factory(self, factory: Any) -> Decisions:
        give = getattr(self.classifier, "with_factory", None)
        return replace(self, classifier=give(factory)) if give else self

    def estimates(self) -> Mapping[str, Estimate]:
        return self.classifier.estimates() if self.classifier else {}

    def predict(self, rows: Rows, level: float = 0.95) -> Prediction:
        if self.classifier is None:
            raise BaygoError("this agent had no rows of two classes, so it has no classifier")
        return self.classifier.predict(self.feature_view.of(rows), level)

    def pack(self) -> Parcel:
        facts = {"kind": "point", "form": "decisions", "classes": list(self.classes)}
        arrays = {
            "chosen": self.chosen,
            "patch": np.array(self.feature_view.patch or (), np.int64).ravel(),
        }
        own = Parcel({**facts, "features": list(self.feature_view.features)}, arrays)
        return own | self.classifier.pack().under("classifier") if self.classifier else own

    @classmethod
    def unpack(cls, parcel: Parcel) -> Decisions:
        classes, chosen = parcel.names("classes"), parcel.array("chosen", (None,), np.int32)
        ends = parcel.array("patch", (None,), np.int64).tolist()
        if len(ends) not in (0, 4) or chosen.max(initial=-1) >= len(classes):
            raise InvalidParcel("its patch or its decisions are malformed")
        patch = ((ends[0], ends[1]), (ends[2], ends[3])) if ends else None
        inner = parcel.part("classifier")
        classifier = unpack_posterior(inner) if inner.facts else None
        return cls(classifier, FeatureView(parcel.names("features"), patch), classes, chosen)
