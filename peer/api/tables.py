"""From what Python users have at hand, frames and bare arrays, to tables with named columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from typing import Any

import numpy as np

from peer.data.formats.opening import Source, is_path
from peer.errors import BaygoError
from peer.models.neural.store import is_dataset

TARGET, SITE = "y", "site"


def is_table(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.names is not None
    return is_path(value) or isinstance(value, Mapping) or hasattr(value, "columns")


def as_sources(data: Any) -> list[Source] | dict[str, Source]:
    """One table to share out, or one a site: in a list, or in a mapping from the sites' ids."""
    if isinstance(data, Mapping) and data and all(map(is_dataset, data.values())):
        return {str(name): each for name, each in data.items()}
    if isinstance(data, Mapping) and data and all(map(_is_site, data.values())):
        return {str(name): as_table(each) for name, each in data.items()}
    if isinstance(data, list) and data and all(map(_is_site, data)):
        return [as_table(each) for each in data]
    return [as_table(data)]


def as_table(data: Any, features: Sequence[str] | None = None) -> Source:
    """A pair is (inputs, targets). The columns of an array are `features`, or x1, x2 and so on."""
    if _is_pair(data):
        table = as_table(data[0], features)
        for name, values in _targets(data[1]).items():
            table = with_column(table, name, values)
        return table
    if is_table(data) or (is_dataset(data) and not isinstance(data, list)):
        return data
    try:
        array = np.asarray(data)
    except ValueError:
        raise BaygoError("the rows of the array differ in length") from None
    if array.ndim == 0:
        raise BaygoError(f"a {type(data).__name__} is not a table, a path or an array")
    columns = list(array.T) if array.ndim == 2 else [array]
    if features is not None and len(features) == 1 and array.ndim > 1:
        columns = [array]
    names = features or [f"x{at + 1}" for at in range(len(columns))]
    if len(names) != len(columns):
        raise BaygoError(
            f"the array has {len(columns)} columns, but the model has {len(names)} features: "
            f"{', '.join(names)[:500]}"
        )
    return dict(zip(names, columns, strict=True))


def _targets(values: Any) -> dict[str, Any]:
    """The columns of a matrix are y1, y2 and so on, unless they only mark classes."""
    if len(getattr(values, "shape", ())) != 2 or values.shape[1] == 1:
        return {TARGET: values}
    matrix = np.asarray(values)
    if np.isin(matrix, (0, 1)).all() and (matrix.sum(1) == 1).all():
        raise BaygoError("the targets are one-hot: give each row's class, as `argmax(1)` does")
    return {f"{TARGET}{at}": column for at, column in enumerate(matrix.T, 1)}


def usual_target(table: Any) -> str | None:
    """What `as_table` has called the targets of a pair."""
    names = table if isinstance(table, dict) else ()
    several = takewhile(names.__contains__, (f"{TARGET}{at}" for at in count(1)))
    return TARGET if TARGET in names else ",".join(several) or None


def with_column(table: Source, name: str, values: Any) -> dict[str, Any]:
    if is_path(table):
        raise BaygoError(f"for the file {table}, give the name of a column, not its values")
    names = table.dtype.names if isinstance(table, np.ndarray) else _names(table)
    if name in (str(each).casefold() for each in names or ()):
        raise BaygoError(f"the table has a column {name!r}: give a column's name, not its values")
    return {**{each: table[each] for each in names or ()}, name: values}


def _names(table: Source) -> list[str]:
    return list(
        table if isinstance(table, Mapping) else getattr(table, "column_names", table.columns)
    )


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and not np.isscalar(value[0])


def _is_site(value: object) -> bool:
    return is_table(value) or _is_pair(value) or (is_dataset(value) and type(value) is not list)
