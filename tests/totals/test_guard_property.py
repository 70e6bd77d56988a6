"""Of all that one member ever held of a site, no sum and no difference could show a row.

The rows behind each record are noted as the model takes them, and confirmed by the record's sums.
The rules are stated here afresh, with pandas and a singular value decomposition.
"""

from collections import Counter
from contextlib import suppress
from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from peer.data.rows import Labels
from peer.errors import BaygoError
from peer.models.linear import Linear
from peer.study.floor import Floor
from tests.totals.members import Pair, products


@pytest.fixture
def summed(monkeypatch):
    """Every table that a linear model has summed."""
    tables, add = [], Linear.add

    def noting(model, rows):
        columns = {**rows.features, "y": rows.target}
        plain = {
            name: np.array(each.levels)[each.codes] if isinstance(each, Labels) else each
            for name, each in columns.items()
        }
        model.table = pd.concat([getattr(model, "table", None), pd.DataFrame(plain)])
        tables.append(model.table)
        add(model, rows)

    monkeypatch.setattr(Linear, "add", noting)
    return tables


def behind(record, summed):
    sums = products(record)
    for table in reversed(summed):
        if len(table) == sums["1"]["1"] and np.isclose(table.y @ table.x, sums["y"]["x"], 1e-12):
            return table
    raise AssertionError("a record is of no rows that the model took")


def draw(random, count, rare):
    return pd.DataFrame(
        {
            "x": random.standard_t(3, count),
            "flag": (random.random(count) < rare).astype(float),
            "ward": random.choice(["a", "b", "c"], count, p=[0.6 - rare, 0.4, rare]),
            "y": random.normal(size=count),
        }
    )


def assert_safe(table, min_rows, is_record):
    if table.empty:
        return
    levels = table.ward.nunique() - 1 if "ward" in table else 0
    assert len(table) >= max(min_rows, 3 * (1 + table.select_dtypes("number").shape[1] + levels))
    for name in {"flag", "ward"} & set(table):
        assert table[name].value_counts().min() >= min_rows, name
    if is_record:
        matrix = pd.get_dummies(table).assign(one=1).to_numpy(float)
        left, values, _ = np.linalg.svd(matrix, full_matrices=False)
        assert np.square(left[:, values > 1e-9]).sum(axis=1).max() < 0.9901


def assert_all_safe(tables, min_rows, is_stream):
    for table in tables:
        assert_safe(table, min_rows, is_record=True)
    for one, two in combinations(tables, 2):
        shared = sorted(set(one) & set(two))
        first, second = (Counter(map(tuple, each[shared].to_numpy())) for each in (one, two))
        difference = (first - second) + (second - first)
        table = pd.DataFrame(list(difference.elements()), columns=shared)
        assert_safe(table, min_rows, is_record=is_stream and not first - second)


@pytest.mark.parametrize("seed", range(12))
def test_streams_with_erasures_corrections_and_restarts(seed, summed):
    random = np.random.default_rng(seed)
    min_rows, rare = int(random.choice([3, 5])), random.choice([0.03, 0.15, 0.3])
    file, batches = draw(random, random.integers(5, 400), rare), []
    pair = Pair(file, draw(random, 3000, 0.3), Floor(min_rows), follow=True)
    for _ in range(14):
        action = random.choice(
            ["add", "append", "restart", "erase", "correct"], p=[0.5, *[0.125] * 4]
        )
        more = draw(random, random.choice([1, 2, 10, 60]), rare)
        if action == "add":
            batches.append(more)
            pair.add(more)
            continue
        if action == "append":
            file = pd.concat([file, more], ignore_index=True)
        elif action != "restart":
            file, batches = pd.concat([file, *batches], ignore_index=True), []
            chosen = random.choice(len(file), random.choice([1, 2, 4]), replace=False)
            file.loc[chosen, "x"] += 1
            file = file.drop(index=chosen) if action == "erase" else file
        pair.start(
            file,
            batches,
            replacing=action in ("erase", "correct") or bool(pair.site.status().problems),
        )
        status = pair.site.status()
        if not status.problems:
            assert status.rows + sum(status.left_out.values()) == len(file) + sum(map(len, batches))
    assert_all_safe(tables := [behind(each, summed) for each in pair.held], min_rows, True)
    assert len(tables) > 1 or rare < 0.1


@pytest.mark.parametrize("seed", range(12))
def test_studies_on_nearly_the_same_rows(seed, summed, tmp_path):
    random = np.random.default_rng(seed)
    table, other = draw(random, random.integers(400, 1200), 0.2), draw(random, 50, 0.3)
    for name in ("u", "v"):
        other[name], table[name] = random.normal(size=50), random.normal(size=len(table))
        table.loc[random.choice(len(table), random.choice([0, 1, 2, 30])), name] = np.nan
    choices = ["x,flag,ward", "x,flag,ward,u", "x,flag,v", "x,ward,u,v", "x,flag,ward,v"]
    held = []
    for features in random.choice(choices, 3, replace=False):
        with suppress(BaygoError):
            held += Pair(table, other, folder=tmp_path, features=features).held
    tables = [behind(each, summed) for each in held]
    assert_all_safe(tables, 3, False)
    assert len(tables) > 1


@pytest.mark.parametrize("seed", range(6))
def test_studies_on_nearly_the_same_columns(seed, summed, tmp_path):
    """Their sums for `z` differ by the rows that differ in it, or that only one of them has."""
    random = np.random.default_rng(seed)
    table, other = (draw(random, count, 0.2) for count in (1200, 50))
    column = random.normal(size=1200) if seed % 2 else random.integers(2, size=1200) * 1.0
    tables = []
    for name in "uvw":
        table[name], other[name] = column, random.normal(size=50)
        changed = random.choice(1200, random.integers(3), replace=False)
        table.loc[changed, name] = 1 - table[name][changed]
    for name in "uvw":
        held = Pair(table, other, folder=tmp_path, features=f"x,{name}").held
        tables.append(behind(held[-1], summed).rename(columns={name: "z"}))
    for one, two in combinations(tables, 2):
        first, second = (Counter(map(tuple, each[["x", "z"]].to_numpy())) for each in (one, two))
        rows = {x for x, _ in (first - second) + (second - first)}
        assert not 0 < len(rows) < 3
