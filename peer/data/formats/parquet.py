"""Parquet files, read by DuckDB a column at a time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from peer.data import progress
from peer.data.formats import engine
from peer.data.formats.cells import Cells, CellsBuilder, Sheet, Table, check_size
from peer.data.formats.decimals import decimal_mark
from peer.data.formats.files import reading
from peer.data.values import tidy

_TEXT_ROWS = 1 << 19


@dataclass(kw_only=True)
class ParquetTable(Table):
    path: Path
    numeric: tuple[bool, ...]
    count: int
    decimal: str | None
    has_nulls: bool = True

    def read(self, as_text: Mapping[int, bool]) -> Sheet:
        check_size(self.count * len(as_text), self.name)
        cells: dict[int, Cells | np.ndarray] = {}
        with reading(self.name), self.path.open("rb") as file, engine.connect(self.name) as base:
            for position, text in as_text.items():
                progress.tell(self.name, len(cells) / len(as_text))
                source, column = _source(file), f"#{position + 1}"
                if self.numeric[position] and not text:
                    query = f"SELECT coalesce({column}::DOUBLE, 'nan') AS value FROM {source}"
                    numbers = np.asarray(base.execute(query).fetchnumpy()["value"])
                    if not np.isinf(numbers).any():
                        cells[position] = Cells(numbers)
                        continue
                builder = None
                for offset in range(0, max(self.count, 1), _TEXT_ROWS):
                    query = (
                        f"SELECT coalesce({column}::VARCHAR, '') AS value FROM {source} "
                        f"LIMIT {_TEXT_ROWS} OFFSET {offset}"
                    )
                    texts = np.asarray(base.execute(query).fetchnumpy()["value"])
                    mark = self.decimal or decimal_mark(texts[:1000].tolist())
                    builder = builder or CellsBuilder(text, mark)
                    builder.add(texts)
                    if builder.overflowed:
                        break
                assert builder is not None
                cells[position] = builder.finish()
        return Sheet(cells, self.count)


def open_parquet(path: Path, name: str, decimal: str | None) -> ParquetTable:
    with reading(name), path.open("rb") as file, engine.connect(name) as base:
        schema = base.execute(f"DESCRIBE SELECT * FROM {_source(file)}").fetchall()
        ((count,),) = base.execute(f"SELECT count(*) FROM {_source(file)}").fetchall()
    kinds = [kind.partition("(")[0] if not kind.endswith("]") else "" for _, kind, *_ in schema]
    return ParquetTable(
        name=name,
        header=tuple(tidy(column[0]) for column in schema),
        path=path,
        numeric=tuple(
            kind.endswith("INT") or kind in {"INTEGER", "UINTEGER", "FLOAT", "DOUBLE", "DECIMAL"}
            for kind in kinds
        ),
        count=count,
        decimal=decimal,
    )


def _source(file: IO[bytes]) -> str:
    return f"read_parquet({engine.descriptor(file)})"
