"""A site's model under masks: what it must agree on with the others, told as a set of names."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar, cast

import numpy as np

from peer.beliefs.parcel import InvalidParcel
from peer.data.fingerprints import Fingerprint, row_hashes
from peer.data.rows import Labels, Rows, concatenate
from peer.data.spelling import class_level, level_key, merge_levels
from peer.data.values import YES_NO
from peer.errors import BaygoError
from peer.models.descriptive.procedure import ProceduralModel
from peer.models.design import Layout, feature_of
from peer.models.evidence import Addend, EvidenceModel, Fit, OpenTotals, Totals
from peer.models.size import MOST_COEFFICIENTS, Shape
from peer.models.staged import InStages, OneStage, agree
from peer.totals.double_double import DoubleDouble
from peer.totals.stages import Computation

T = TypeVar("T")
# Stands for the target among the columns with levels.
TARGET = ""
LOWER_ALL_FLOORS = "turn the guard off by starting every agent with --min-rows 1"
REMEDY = f"Merge its rare values, leave the column out, or {LOWER_ALL_FLOORS}"


@dataclass(frozen=True)
class AgreedShape:
    shape: Shape
    record: tuple[str, int] | None  # the header and the length of a user's own model's


class MaskedSite(InStages):
    """`like` has the columns, and `codings` says how the site has read them."""

    def __init__(self, model: EvidenceModel, like: Rows, codings: Mapping[str, str]) -> None:
        self._own = None if isinstance(model, OpenTotals) else _Additive(model)
        super().__init__(OpenTotals(self._own) if self._own else model)
        self.fingerprint, self.codings, self._batches = Fingerprint(), codings, [like]
        self._found: dict[Hashable, Any] = {}

    def add(self, rows: Rows) -> None:
        super().add(rows)
        self.fingerprint = self.fingerprint.plus(row_hashes(rows))
        self._batches.append(rows)
        self._found.clear()

    def cached(self, key: Hashable, find: Callable[[Rows], T]) -> T:
        """What `find` makes of the rows, kept until there are more."""
        if key not in self._found:
            self._found[key] = find(self.rows)
        return cast(T, self._found[key])

    @property
    def rows(self) -> Rows:
        if len(self._batches) > 1:
            self._batches = [concatenate(self._batches)]
        return self._batches[0]

    @property
    def guards_itself(self) -> bool:
        """Such a model judges each of its own cells, and does without the levels that are rare."""
        return isinstance(self._model, ProceduralModel)

    @property
    def _shape(self) -> Shape:
        """A model that has no terms still needs the levels agreed, for the guard's counts."""
        shape = self._model.shape()
        return shape if shape.layout.features or self.guards_itself else self.cached("", Shape.of)

    @property
    def labelled(self) -> list[str]:
        """The columns whose levels are to be agreed, in an order that all sites share."""
        like, kinds = self._batches[0], self._shape.layout.kinds
        names = sorted(name for name in map(str.casefold, like.features) if kinds.get(name))
        return names + [TARGET] * isinstance(like.target, Labels)

    def level_counts(self) -> list[Counter[str]]:
        """Of each labelled column, under keys that a level's spellings share."""
        found = []
        for name in self.labelled:
            column = self.rows.target if name == TARGET else feature_of(self.rows, name)
            assert isinstance(column, Labels)
            found.append(counts := Counter[str]())
            for level, count in zip(column.levels, column.counts().tolist(), strict=True):
                counts[_key(name, level)] += count
        return found

    def names(self, is_common: Callable[[int, str], bool]) -> list[str]:
        """Each is one fact, so that their union over sites shows no site's own combination.

        `is_common` is asked of a level's key, with its column's position among the `labelled`.
        """
        layout, classes = self._shape
        positions = {name: at for at, name in enumerate(self.labelled)}
        bare = tuple(each._replace(levels=each.levels and ()) for each in layout.features)
        names: list[tuple[str, str, object]] = [
            ("layout", "", replace(layout, features=bare).to_json()),
            *(("coding", column, coding) for column, coding in self.codings.items()),
        ]
        for column, levels in (*layout.features, (TARGET, classes)):
            column = column.casefold()
            for level in levels or ():
                if column not in positions or is_common(positions[column], _key(column, level)):
                    names.append(("level", column, level))
                elif not self.guards_itself:
                    names.append(("rare", column, None))
            answers = [YES_NO[key] for key in map(level_key, levels or ()) if key in YES_NO]
            if len(answers) > len(set(answers)):
                names.append(("unlike", column, None))
        if self._own:
            header, addend = self._own.addend({})
            names.append(("record", "", [header, len(addend.high)]))
        return sorted({json.dumps(name) for name in names})

    def agreed(self, names: Sequence[str]) -> Shape:
        """From the union of the sites' names. Raises InvalidParcel with the reason if none is."""
        found = _agreement(tuple(names))
        if found.shape.layout.kinds != self._shape.layout.kinds:
            raise InvalidParcel("the sites have other features")
        if (found.record is None) != (self._own is None):
            raise InvalidParcel("the sites have other models")
        return found.shape

    def computation(self, names: Sequence[str]) -> Computation:
        shape, record = self.agreed(names), _agreement(tuple(names)).record
        if (own := self._own) and record:
            return OneStage(own, *record, lambda: own.addend({}).values)
        return self._model.in_stages(shape)


def _key(column: str, level: str) -> str:
    key = level_key(class_level(level) if column == TARGET else level)
    return YES_NO.get(key, key)


@lru_cache(maxsize=8)
def _agreement(names: tuple[str, ...]) -> AgreedShape:
    told: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    try:
        for kind, column, value in map(json.loads, names):
            told[kind][column].append(value)
        layouts = [Layout.from_json(each) for each in told["layout"][""]]
        records = [(str(header), int(length)) for header, length in told["record"][""]]

        def levels(column: str) -> tuple[str, ...]:
            spellings = tuple(map(str.strip, told["level"][column]))
            # 0 and no are one answer, unless some site has both.
            if column not in told["unlike"] and {*map(level_key, spellings)} <= YES_NO.keys():
                return merge_levels([[each] for each in spellings])
            return spellings

        def filled(layout: Layout) -> Layout:
            features = (
                each if each.levels is None else each._replace(levels=levels(each.name.casefold()))
                for each in layout.features
            )
            return replace(layout, features=tuple(features))

        shapes = [Shape(filled(each), levels(TARGET)) for each in layouts]
        alike = len({frozenset(each.kinds.items()) for each in layouts}) == 1
    except (ValueError, TypeError, OverflowError, RecursionError):
        alike = False
    if not alike or any(not 0 < length <= MOST_COEFFICIENTS**2 for _, length in records):
        raise InvalidParcel("the sites' names are malformed")
    for column in told["rare"]:
        what = "a class of the target" if column == TARGET else f"a level of {column!s:.100}"
        raise InvalidParcel(
            f"over all sites, {what} has fewer than `min_rows` rows, which a total would give "
            f"away. {REMEDY}"
        )
    for column, codings in told["coding"].items():
        if len(codings) > 1:
            raise InvalidParcel(
                f"the sites read a column differently: {column!s:.100} is {codings[0]!r:.100} at "
                f"some but {codings[1]!r:.100} at others. Code it alike at every site, or give "
                "`init` --categorical, or sample DATA that has every spelling"
            )
    if len(records) > 1:
        raise InvalidParcel("the sites' records differ in header or length, so they do not add")
    return AgreedShape(agree(shapes), records[0] if records else None)


class _Additive:
    """A user's own `EvidenceModel`, to which the total is the record of one large site."""

    def __init__(self, model: EvidenceModel) -> None:
        if getattr(model, "additive", False) is not True:
            raise BaygoError(
                "this study is masked, so its model sees only the sum of the sites' records. If "
                "that is all that it needs, give its class `additive = True`. If not, set "
                "`privacy` to open, and every member will see each site's record"
            )
        self._model = model

    def add(self, rows: Rows) -> None:
        self._model.add(rows)

    def shape(self) -> Shape:
        return Shape(Layout(()))

    def in_stages(self, shape: Shape) -> Computation:
        raise NotImplementedError  # the header and the length are agreed too

    def addend(self, others: Totals) -> Addend:
        header, values = self._model.evidence({})
        return Addend(header, DoubleDouble.of(values))

    def is_stale(self, fit: Fit) -> bool:
        return False

    def check(self, header: str, addends: np.ndarray) -> None:
        self._model.check(header, addends)

    def fit(self, totals: Totals) -> Any:
        return self._model.fit({header: total.high[None] for header, total in totals.items()})
