"""Which columns the user asked for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Columns:
    """Names match a table's header whatever their letter case or padding."""

    target: str | None = None
    # None means every other column less the site column; () means none.
    features: tuple[str, ...] | None = None
    # Labels whatever they look like, beside those inferred. The target may be one.
    categorical: tuple[str, ...] | None = None
    site: str | None = None
    # Needed only for a threshold split.
    extra: tuple[str, ...] = ()
    # "." or ",": the decimal mark. None means the one that the columns in use show.
    decimal: str | None = None
    # What stands for a missing value: MARK, or COLUMN=MARK. An empty cell always does.
    missing: tuple[str, ...] | None = None
    # Of a text file without a byte-order mark. None means UTF-8.
    encoding: str | None = None
    # The header, for a file that has none.
    names: tuple[str, ...] | None = None
    # The kinds are fixed: a column outside `categorical` is numeric, and a word there is an error.
    settled: bool = False
    # Categorical columns in which Y, N, T, F, 1 and 0 mean yes and no. A few rows cannot show it.
    yes_no: tuple[str, ...] = ()
    # The file is still being written, so a last line without its line end is left for later.
    growing: bool = False
    # Further columns that are not features, by role: time, offset and weight, which are numbers,
    # and event, "target 2", "target 3" and so on, which are typed as `target` is.
    roles: Mapping[str, str] = field(default_factory=dict)
    # As in `Schema`. Once settled, the target, features and roles name what a formula derives,
    # and `categorical` names both those and the table's own columns.
    formula: str | None = None
    where: str | None = None
    row_weights: str | None = None
    event: str | None = None
    unknown: tuple[str, ...] = ()
    knots: Mapping[str, Sequence[float]] = field(default_factory=dict)
    # What places the other knots. Quantiles are rows' values, so they suit only one user's rows.
    knots_from: Literal["quantiles", "moments", "totals"] = "quantiles"
    # The rows are to be predicted, so the formula's outcome is not read.
    predicting: bool = False
    # There is no target, and rows are kept whatever they lack: see `missing.fill_gaps`.
    incomplete: bool = False
    # As in `Schema`. Of several targets, `target` names the first.
    lazy: bool = False
    targets: tuple[str, ...] = ()
    image_shape: tuple[int, ...] | None = None

    @property
    def derives(self) -> bool:
        texts = self.formula, self.where, self.row_weights, self.event
        return bool(self.unknown) or any(each is not None for each in texts)

    def for_another_table(
        self,
        decimal: str | None = None,
        missing: str | Sequence[str] | None = None,
        encoding: str | None = None,
        names: str | Sequence[str] | None = None,
    ) -> Columns:
        """For rows to predict or add. What is not given stays, but `names` fitted one file only."""
        return replace(
            self,
            decimal=decimal or self.decimal,
            missing=self.missing if missing is None else _listed(missing),
            encoding=encoding or self.encoding,
            names=None if names is None else _listed(names),
        )

    @classmethod
    def from_json(cls, keys: Mapping[str, Any]) -> Columns:
        """The inverse of `asdict` and JSON. Raises TypeError for other keys."""
        values: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in keys.items()
        }
        return cls(**values)


def _listed(items: str | Sequence[str]) -> tuple[str, ...]:
    parts = items.split(",") if isinstance(items, str) else map(str, items)
    return tuple(filter(None, map(str.strip, parts)))
