"""Tables in memory: data frames, and mappings of column names to arrays or lists."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from peer.data.formats.cells import Cells, CellsBuilder, Sheet, Table
from peer.data.formats.decimals import decimal_mark
from peer.data.values import quoted, tidy
from peer.errors import BaygoError


@dataclass(kw_only=True)
class MemoryTable(Table):
    columns: Sequence[Any]
    decimal: str | None = None
    has_nulls: bool = True

    def read(self, as_text: Mapping[int, bool]) -> Sheet:
        arrays = {position: self.array(position) for position in as_text}
        lengths = {len(array): self.header[position] for position, array in arrays.items()}
        if len(lengths) > 1:
            sizes = ", ".join(f"{quoted(name)} has {count}" for count, name in lengths.items())
            raise BaygoError(f"{self.name} has columns of different lengths: {sizes}.")
        cells = {
            position: array if array.ndim > 1 else self._cells(array, as_text[position])
            for position, array in arrays.items()
        }
        return Sheet(cells, next(iter(lengths), 0))

    def array(self, position: int) -> np.ndarray:
        column, where = self.columns[position], f"{self.name}: {quoted(self.header[position])}"
        if hasattr(type(column), "filled"):  # A masked array.
            column = column.tolist() if column.ndim == 1 else column.astype(float).filled(np.nan)
        elif hasattr(column, "to_pylist") and column.null_count:
            column = column.to_pylist()
        try:
            array = np.asarray(column)
            if array.dtype == object and array.size and np.ndim(array.flat[0]):
                array = np.stack(list(array))
        except ValueError:
            raise BaygoError(f"{where} has rows of different shapes.") from None
        if array.ndim == 0:
            raise BaygoError(f"{where} is a single value. Give a list or array, one value a row.")
        if array.shape[1:] == (1,):
            array = array[:, 0]
        if array.dtype.kind == "c" or (array.ndim > 1 and array.dtype.kind not in "biuf"):
            raise BaygoError(f"{where} must hold real numbers, not {array.dtype}.")
        return array

    def _cells(self, array: np.ndarray, as_text: bool) -> Cells:
        if array.dtype.kind in "iuf" and not as_text and not np.isinf(array).any():
            return Cells(array.astype(np.float64))
        if array.dtype.kind in "biufMm":
            distinct, index = np.unique(array, return_inverse=True)
            texts = np.array([_text(value) for value in distinct], dtype=object)[index]
        else:
            texts = np.array([_text(value) for value in array.tolist()], dtype=object)
        # Floats among other objects were spelt by Python, whatever mark the user's files have.
        answer = self.decimal if all(isinstance(value, str) for value in array[:1000]) else None
        builder = CellsBuilder(as_text, answer or decimal_mark(texts[:1000].tolist()))
        builder.add(texts)
        return builder.finish()


def open_frame(frame: Any, name: str, decimal: str | None) -> MemoryTable:
    """A pandas, polars or Arrow table, a structured array or a mapping, told by what it offers."""
    if isinstance(frame, Mapping):
        names, columns = list(frame), list(frame.values())
    elif hasattr(frame, "column_names"):
        names, columns = frame.column_names, frame.columns
    elif hasattr(frame, "iloc") and hasattr(frame, "columns"):
        names, columns = list(frame.columns), [column for _, column in frame.items()]
    elif hasattr(frame, "get_columns"):
        names, columns = frame.columns, frame.get_columns()
    elif isinstance(frame, np.ndarray) and frame.dtype.names:
        names = list(frame.dtype.names)
        columns = [frame[column] for column in names]
    else:
        raise BaygoError(
            f"{name} is a {type(frame).__name__}. Give a path, a data frame, or a mapping of "
            "column names to arrays."
        )
    header = tuple(tidy(str(column)) for column in names)
    return MemoryTable(
        name=name,
        header=header,
        columns=columns,
        decimal=decimal,
        categorical=tuple(
            name for name, column in zip(header, columns, strict=True) if _is_categorical(column)
        ),
    )


def _is_categorical(column: Any) -> bool:
    kind = str(getattr(column, "dtype", None) or getattr(column, "type", ""))
    return kind.lower().startswith(("categor", "enum", "dictionary"))


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    text = "" if value is None else str(value)
    return "" if text in {"nan", "<NA>", "NaT"} else text
