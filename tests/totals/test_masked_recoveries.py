"""Rows that masked totals would show, though every count passes."""

import numpy as np
import pandas as pd
import pytest

from peer.sim.simulator import Simulation
from tests.algorithms.test_masked import masked
from tests.problems import plan_for
from tests.survival import simulation
from tests.totals.members import patients, products


def total_of(sites, min_rows):
    """The cross-products that a member ends with, if any, and the outcome."""
    running = masked(sites, model="linear", site_effects="none", min_rows=min_rows)
    outcome, state = running.run(), running.agents["a"].learner.rule._masked.stage.state
    if "model.total" not in state.arrays:
        return None, outcome
    return products((state.facts["model.header"], state.arrays["model.total"][None])), outcome


def sites_with(change, rows, size):
    """The last `rows` rows are changed, at a site of that `size`."""
    table = patients(120 + size).assign(both=lambda each: each.age + each.dose)
    table.loc[table.index[-rows:], change[0]] += change[1]
    table = table if change[0] == "both" else table.drop(columns="both")
    return table, {"a": table[:60], "b": table[60:120], "c": table[120:]}


@pytest.mark.parametrize("size", [1, 60])
@pytest.mark.parametrize("change", [("both", 1.0), ("dose", 1e9)], ids=["relation", "outlier"])
def test_a_row_that_stands_out(change, size):
    table, sites = sites_with(change, 1, size)
    sums, _ = total_of(sites, min_rows=1)
    row = sums["both"] - sums["age"] - sums["dose"] if "both" in sums else sums["dose"]
    assert row["y"] / row["1"] == pytest.approx(table.y.iloc[-1], rel=1e-5)
    sums, outcome = total_of(sites, min_rows=3)
    assert sums is None and "differ from the rest in" in outcome.shortfall()


def test_enough_such_rows_count_though_each_is_alone_at_its_site():
    table, sites = sites_with(("both", 1.0), 4, 4)
    del sites["c"]
    outcome = total_of(sites | {f"c{n}": table[120 + n : 121 + n] for n in range(4)}, 3)[1]
    assert outcome.complete and outcome.rows_used == 124


def test_the_padding_of_all_sites_may_cost_a_twentieth_of_the_rows():
    for padded, complete in ((3, True), (4, False)):
        plan = plan_for({n: patients(60, ord(n)) for n in "abc"}, privacy="masked", min_rows=3)
        for site in plan.sites.values():
            vars(site)["left_out"] = {"padding": padded}
            vars(site)["padded_beside"] = "the study first"
        outcome = Simulation(plan).run()
        assert outcome.complete if complete else "over 5%" in outcome.shortfall()
    assert "the earlier one is the study first" in outcome.shortfall()


@pytest.mark.parametrize(("privacy", "outliers"), [("masked", 1), ("open", 1), ("masked", 0)])
def test_a_table_does_not_show_an_outlier_as_its_mean(privacy, outliers):
    table = patients(90).assign(site=np.repeat([*"abc"], 30))[["site", "age", "dose"]]
    table.loc[17, "dose"] += 1e9 * outliers
    found = simulation(table, model="describe", privacy=privacy, min_rows=3).run().as_json()
    assert [*found["description"]["overall"]["columns"]] == ["age", "dose"][: 2 - outliers]


@pytest.mark.parametrize("min_rows", [1, 3])
def test_tables_by_group_do_not_describe_the_one_row_that_lacks_a_value(min_rows):
    table = pd.DataFrame({"site": np.repeat([*"abc"], 200), "sex": np.resize([*"fm"], 600)})
    table["age"] = np.resize([50.0, 60, 70], 600)
    table.loc[17, "age"] = np.nan
    keys = {"model": "describe", "by": "sex", "privacy": "masked", "min_rows": min_rows}
    found = simulation(table, **keys).run().as_json()["description"]["groups"]
    missing = found.get("m", {"columns": {}})["columns"].get("age", {}).get("missing")
    assert missing == (1 if min_rows == 1 else None)
