"""Predictions as CSV and as JSON."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable
from itertools import count
from typing import IO

import numpy as np

from peer.models.posterior import Classes
from peer.models.predictions import Answer
from peer.report.terminal import printable

_BLOCK_ROWS = 10_000
_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)\s*[-+=@\t\r\uff0b\uff0d\uff1d\uff20]")


def as_text(name: str) -> str:
    """With a quote before what a spreadsheet would run as a formula."""
    return f"'{name}" if _FORMULA.match(name) else name


def write_csv(answer: Answer, out: IO[str]) -> None:
    """`row` counts the rows of the input from 1. What cannot be predicted is blank."""
    columns = _columns(answer)
    if isinstance(answer.prediction, Classes):
        quoted = {name: as_text(name) for name in answer.prediction.classes}
        columns["class"] = np.array([quoted.get(name, name) for name in columns["class"]], object)
    if answer.files:
        columns["file"] = np.array([as_text(printable(name)) for name in answer.files], object)
    csv.writer(out, lineterminator="\n").writerow(["row", *columns])
    for start in range(0, len(next(iter(columns.values()))), _BLOCK_ROWS):
        block = [_listed(each[start : start + _BLOCK_ROWS], np.isnan) for each in columns.values()]
        # In one piece, since an unbuffered stream would make a system call of each row.
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
            zip(count(start + 1), *block)
        )
        out.write(text.getvalue())


def write_json(answer: Answer, level: float, out: IO[str]) -> None:
    prediction, columns = answer.prediction, _columns(answer)
    columns.pop("file", None)
    rows = zip(
        *(_listed(each, lambda x: ~np.isfinite(x)) for each in columns.values()), strict=True
    )
    if isinstance(prediction, Classes):
        classes = prediction.classes
        about: dict[str, object] = {"classes": classes}
        entries = [
            {"class": chosen, "probabilities": dict(zip(classes, rest, strict=True))}
            | {"novelty": novelty, "unfamiliar": unfamiliar}
            for chosen, *rest, novelty, unfamiliar in rows
        ]
    else:
        about, entries = {"level": level}, [dict(zip(columns, row, strict=True)) for row in rows]
    for entry, name in zip(entries, answer.files, strict=False):
        entry["file"] = name
    about |= {"complete": not answer.missing + answer.problems, "missing": answer.missing}
    about |= {"notes": answer.notes + answer.problems}
    out.write(json.dumps({**about, "predictions": entries}) + "\n")


def _columns(answer: Answer) -> dict[str, np.ndarray]:
    """With `unfamiliar` as 0 and 1, not 0.0 and 1.0."""
    columns = answer.columns()
    marks = np.nan_to_num(columns["unfamiliar"], nan=2).astype(int)
    return columns | {"unfamiliar": np.array([0, 1, None], dtype=object)[marks]}


def _listed(column: np.ndarray, is_blank: Callable[[np.ndarray], np.ndarray]) -> list[object]:
    if column.dtype != object and (blank := is_blank(column)).any():
        column = np.where(blank, np.array(None), column)
    return column.tolist()
