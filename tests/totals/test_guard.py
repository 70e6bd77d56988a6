"""What the guard holds back, refuses and pads, and what it tells the site."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import peer
from peer.data.rows import Rows
from peer.errors import Declined
from peer.provision.folder import settle
from peer.study.floor import Floor
from peer.study.plan import plan_agent
from peer.study.settings import parse
from peer.study.used_rows import UsedRows
from peer.totals.guard import Guard
from tests.totals.members import Pair, patients, products

OTHER = patients(1000, seed=99)


@pytest.fixture(autouse=True)
def one_order_of_padding(monkeypatch):
    """Whether a small site can afford its padding depends on which rows its key picks."""
    keys = SimpleNamespace(token_bytes=np.random.default_rng(0).bytes)
    monkeypatch.setattr("peer.study.used_rows.secrets", keys)


def assert_pooled(pair, *tables):
    expected = smf.ols("y ~ age + dose + smoker", pd.concat([OTHER, *tables])).fit().params
    found = [each.mean for each in pair.member.posterior().estimates().values()]
    np.testing.assert_allclose(found, expected, rtol=1e-8)


def planned(table, floor=None, state=None, **keys):
    settings, _ = settle(
        parse({"target": None if "formula" in keys else "y", "agents": ["site", "member"], **keys})
    )
    return plan_agent(settings, "site", table, state=state, floor=floor)


@pytest.mark.parametrize(
    ("change", "column"),
    [
        (lambda t: t[:14], None),
        (lambda t: t.assign(smoker=1.0 * (t.index < 2)), "smoker"),
        (lambda t: t.assign(smoker=1.0 * (t.index > 1)), "smoker"),
        (lambda t: t.assign(smoker=5.0 + 2 * (t.index < 2)), "smoker"),
        (lambda t: t.assign(dose=t.dose + 1e5 * (t.index == 7)), "dose"),
        (lambda t: t.assign(y=t.y + 1e5 * (t.index == 7)), "y"),
        # Neither column is odd by itself, but their difference is.
        (lambda t: t.assign(dose=t.age + (t.index == 7)), "age|dose"),
    ],
)
def test_fixed_rows_that_could_show_one_are_refused_with_the_column(change, column):
    assert len(planned(patients(60)).sites["site"].rows) == 60
    with pytest.raises(Declined, match=f"Leave ({column}) out" if column else "at least 15 rows"):
        planned(change(patients(60)))


def test_a_timestamp_is_no_outlier():
    planned(patients(60).assign(age=1.7e9 + np.arange(60.0)))


def test_the_cells_of_an_interaction_count_but_a_chance_zero_does_not():
    table = patients(200).assign(ward=["a", "b"] * 100)
    planned(table.assign(dose=table.dose * (table.index != 3)), formula="y ~ dose * ward")
    table["smoker"] = 1.0 * ((table.ward == "a") & (table.index < 90) | (table.index == 1))
    planned(table, formula="y ~ smoker + ward")
    with pytest.raises(Declined, match="smoker:ward"):
        planned(table, formula="y ~ smoker * ward")


def test_a_whole_update_waits_for_its_rare_value_and_then_counts_in_full():
    first, rare = patients(40), patients(30, seed=1).assign(smoker=[1.0] + [0.0] * 29)
    pair = Pair(first, OTHER, follow=True)
    pair.add(rare)
    for restart in (False, True):
        if restart:
            pair.start(first, [rare])
        status = pair.site.status()
        assert (status.rows, status.left_out, status.problems) == (40, {"min_rows": 30}, ())
        assert not status.pending and "in smoker" in " ".join(status.notes)
        assert_pooled(pair, first)
    pair.add(last := patients(2, seed=2).assign(smoker=1.0))
    assert_pooled(pair, first, rare, last)


def test_waiting_rows_that_a_wipe_destroys_are_missed():
    pair = Pair(first := patients(40), OTHER, follow=True)
    pair.add(patients(5, seed=1))
    pair.site = None
    pair.start(first)
    assert "has lost rows" in pair.site.status().problems[0]


def test_rows_that_wait_still_wait_after_the_checkpoints_are_lost():
    pair = Pair(first := patients(40), OTHER, follow=True)
    pair.add(few := patients(3, seed=1))
    pair.site = None
    pair.start(first, [few])
    status = pair.site.status()
    assert (status.rows, status.left_out, status.problems) == (40, {"min_rows": 3}, ())
    pair.add(more := patients(30, seed=2))
    assert [products(each)["1"]["1"] for each in pair.held] == [40, 73]
    assert_pooled(pair, first, few, more)


def test_the_padding_of_an_erasure_is_counted_and_stays_out():
    pair = Pair(table := patients(500), OTHER)
    pair.start(table := table.drop(index=9), replacing=True)
    padded, record = pair.site.status().left_out["padding"], pair.held[-1]
    assert 14 <= padded <= 30 and pair.site.status().rows == 499 - padded
    pair.start(table)
    np.testing.assert_allclose(products(pair.held[-1]), products(record), rtol=1e-12)
    pair.add(patients(50, seed=1))
    status = pair.site.status()
    assert (status.rows, status.left_out) == (549 - padded, {"padding": padded})


def test_an_erasure_that_would_cost_too_much_leaves_the_record_and_says_so():
    pair = Pair(table := patients(60), patients(60, seed=1))
    pair.start(table[1:], replacing=True)
    assert len(pair.held) == 1 and "over 5%" in pair.site.status().problems[0]


def test_a_correction_after_a_wipe_is_padded_too():
    pair = Pair(table := patients(500), OTHER)
    pair.site = None
    pair.start(corrected := table.assign(dose=table.dose + (table.index == 3)))
    pair.start(corrected, replacing=True)
    assert products(pair.held[0])["1"]["1"] - products(pair.held[-1])["1"]["1"] >= 15


def test_a_half_life_counts_effective_rows():
    guard, random = Guard(3, half_life=20), np.random.default_rng(0)
    x, y = random.normal(size=(2, 1000))
    assert guard.objection(Rows({"x": x, "flag": 1.0 * (np.arange(1000) % 4 == 0)}, y)) is None
    # Of its four rows, only the newest has any weight.
    spread = Rows({"x": x, "flag": 1.0 * (np.arange(1000) % 333 == 0)}, y)
    assert Guard(3).objection(spread) is None and guard.objection(spread).column == "flag"
    with pytest.raises(Declined, match="at least 6"):
        planned(patients(100), half_life=4, follow=True)
    planned(patients(100), half_life=6)


def test_a_study_that_is_too_close_to_an_earlier_one_is_declined_by_name(tmp_path):
    table = patients(20).assign(weight=lambda t: (t.age**2).where(t.index > 0))
    planned(table, state=tmp_path, features="age,dose")
    with pytest.raises(Declined, match=r"the study default .* over 5%"):
        planned(table, state=tmp_path, features="age,dose,weight")
    assert not planned(table, state=tmp_path, features="age,smoker").sites["site"].left_out
    stored = (tmp_path / "used-rows.safetensors").read_bytes()
    assert b"dose" not in stored and table.age.to_numpy()[:1].tobytes() not in stored


def test_a_site_that_was_small_under_masks_has_no_open_sums_once_it_has_grown(tmp_path):
    keys = {"state": tmp_path, "agents": ["site", "member", "third"]}
    planned(patients(40)[:1], privacy="masked", features="age", **keys)
    assert planned(patients(40), privacy="masked", features="dose", **keys).sites["site"].was_small
    with pytest.raises(Declined, match="rows that it had then"):
        planned(patients(40), privacy="open", features="age,dose", **keys)


def test_two_recodings_of_a_column_do_not_differ_by_one_row(tmp_path):
    table = patients(1200)
    ages = np.sort(table.age)[::-1]

    def old(count):
        formula = f"y ~ I(age > {ages[count - 1 : count + 1].mean()})"
        rows = planned(table, state=tmp_path, formula=formula, target=None).sites["site"].rows
        return set(rows.target[next(iter(rows.features.values())).codes == 1])

    first, far, near = old(180), old(300), old(181)
    assert (len(first), len(far)) == (180, 300) and len(first ^ near) >= 3


@pytest.mark.parametrize("table_first", [True, False])
def test_a_table_and_a_regression_differ_by_no_single_value(table_first, tmp_path):
    table = patients(300).assign(sex=lambda t: np.where(t.index < 20, "f", "m"))
    table.loc[100:160, "sex"] = "f"
    table.loc[19:38, "dose"] = table.loc[50, "age"] = np.nan
    studies = [
        {"model": "describe", "features": "age,dose", "by": "sex", "target": None},
        {"formula": "y ~ age + dose + sex"},
    ][:: 1 if table_first else -1]
    used = [planned(table, state=tmp_path, **each).sites["site"].rows.features for each in studies]
    for name in ("age", "dose"):
        for sex in "fm":
            group = set(table[name][table.sex == sex].dropna())
            one, two = (group & set(each[name]) for each in used)
            assert len(one ^ two) not in (1, 2), (name, sex)


def test_rows_are_told_apart_by_the_columns_that_two_studies_read_alike(tmp_path):
    table = patients(201).assign(weight=lambda t: (t.age**2).where(t.index > 0))

    def used(folder, **keys):
        return len(planned(table, state=tmp_path / folder, **keys).sites["site"].rows)

    table["group"] = table.index % 2
    assert used("a", features="age,dose", where="group == 0") == 101
    assert used("a", features="age", where="group == 1") == 100
    assert used("b", features="age,smoker") == 201
    assert used("b", features="age,smoker,weight", categorical="smoker") <= 192


@pytest.mark.parametrize("flip", [0, 1])
def test_masked_counts_show_two_columns_that_differ_in_one_row(flip):
    guard, table = Guard(3), patients(200)

    def objection(unlike):
        ever = np.abs(table.smoker.to_numpy() - flip - 0.0)
        ever[:unlike] = 1 - ever[:unlike]
        rows = Rows({"smoker": table.smoker.to_numpy(), "ever": ever}, table.y.to_numpy())
        return guard.judge(guard.counts(rows, [("smoker", None), ("ever", None)]))

    assert [objection(unlike) is None for unlike in (0, 1, 2, 3)] == [True, False, False, True]


def test_rows_appended_to_a_study_are_compared_with_the_other_studies(tmp_path):
    table = patients(900).assign(weight=lambda t: (t.age**2).where(t.index != 800))

    def used(count, features):
        return len(planned(table[:count], state=tmp_path, features=features).sites["site"].rows)

    assert (used(500, "age"), used(900, "age,weight")) == (500, 899)
    assert 860 < used(900, "age") == used(900, "age") <= 892


@pytest.mark.parametrize("follows", [(True, False), (False, True), (True, True)])
def test_a_followed_file_serves_one_study(follows, tmp_path):
    plan, memory = planned(patients(100)), UsedRows(tmp_path)
    first, second = (replace(plan.study, name=name) for name in ("first", "second"))
    for _ in range(2):
        memory.admit(first, plan.sites["site"], follows=follows[0])
    memory.admit(second, plan.sites["site"], "another", follows=follows[1])
    with pytest.raises(Declined, match="the study first has used"):
        memory.admit(second, plan.sites["site"], follows=follows[1])


def test_disjoint_groups_of_nearly_one_size_are_not_padded(tmp_path):
    table = patients(201).assign(group=lambda t: t.index % 2)
    for group in (0, 1):
        plan = planned(table, state=tmp_path, features="age,dose", where=f"group == {group}")
        assert len(plan.sites["site"].rows) == 101 - group


def test_the_moments_of_other_algorithms_are_padded_after_a_deletion(tmp_path):
    table = patients(500)
    sizes = [
        len(planned(each, state=tmp_path, algorithm="diffusion").sites["site"].rows)
        for each in (table, table[1:], table[1:])
    ]
    assert sizes[0] == 500 and 475 <= sizes[1] == sizes[2] <= 485


def test_only_the_site_itself_lowers_its_floor():
    entry = {"members": {"site": {"min_rows": 1}, "member": {}}}
    for keys in ({"min_rows": 1}, entry):
        assert "keeps min_rows = 3" in planned(patients(60), **keys).notes[-1]
        assert planned(patients(60), **keys).study.min_rows == 3
        assert planned(patients(5), Floor(1), model="linear", **keys).study.min_rows == 1
    assert planned(patients(60), Floor(1), min_rows=5).study.min_rows == 5
    assert planned(patients(60), Floor(7), min_rows=5).study.min_rows == 7
    with pytest.raises(Declined, match="masked studies only"):
        planned(patients(60), Floor(privacy="masked"))


def test_one_user_who_holds_all_rows_uses_them_all():
    table = patients(9).assign(ward=["a"] * 8 + ["b"])
    expected = smf.ols("y ~ age + dose + smoker + ward", table).fit().params["ward[T.b]"]
    result = peer.fit(table, "y", agents=3)
    assert result.estimates["ward=b"].mean == pytest.approx(expected)


def test_init_says_what_an_update_needs_and_deployments_keep_the_floors(command):
    for name, count in (("a", 60), ("b", 10)):
        patients(count).to_csv(f"{name}.csv", index=False)
    options = "a.csv", "b.csv", "--target", "y", "--model", "linear"
    told = command("init", "guarded", *options).stderr
    assert "sums only of 15 rows" in told and "will not start: the sums of b" in told
    done = command("init", "fleet", *options, "--min-rows", 1)
    assert "will" not in done.stderr and "--min-rows=1" in done.stdout
    for kind in ("compose", "kubernetes", "systemd"):
        command("deploy", kind, "fleet", "--out", kind)
        texts = (each.read_bytes() for each in Path(kind).rglob("*") if each.is_file())
        assert sum(text.count(b"--min-rows=1") for text in texts) == 2
