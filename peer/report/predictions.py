"""Predictions as CSV and as JSON."""

from __future__ import annotations

import csv
import json
import re
from math import isnan
from typing import IO

from peer.assembly.predictions import Answer
from peer.assembly.reports import finite
from peer.models.posterior import Classes

_BLOCK_ROWS = 10_000
_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)\s*[-+=@\t\r\uff0b\uff0d\uff1d\uff20]")


def write_csv(answer: Answer, out: IO[str]) -> None:
    """`row` counts the rows of the input from 1. What cannot be predicted is blank."""
    columns, writer = answer.columns(), csv.writer(out, lineterminator="\n")
    writer.writerow(["row", *columns])
    for start in range(0, len(next(iter(columns.values()))), _BLOCK_ROWS):
        block = [
            map(_cell, each[start : start + _BLOCK_ROWS].tolist()) for each in columns.values()
        ]
        writer.writerows(zip(range(start + 1, start + 1 + _BLOCK_ROWS), *block, strict=False))


def write_json(answer: Answer, level: float, out: IO[str]) -> None:
    prediction, columns = answer.prediction, answer.columns()
    rows = zip(*(each.tolist() for each in columns.values()), strict=True)
    if isinstance(prediction, Classes):
        classes = prediction.classes
        about: dict[str, object] = {"classes": classes}
        entries = [
            {"class": chosen, "probabilities": dict(zip(classes, rest, strict=True))}
            for chosen, *rest in rows
        ]
    else:
        about, entries = {"level": level}, [dict(zip(columns, row, strict=True)) for row in rows]
    about |= {"complete": not answer.missing, "missing": answer.missing, "notes": answer.notes}
    out.write(json.dumps(finite({**about, "predictions": entries})) + "\n")


def _cell(value: float | str | None) -> float | str | None:
    if isinstance(value, str):
        # A spreadsheet would run such a class name as a formula.
        return f"'{value}" if _FORMULA.match(value) else value
    return None if value is None or isnan(value) else value
