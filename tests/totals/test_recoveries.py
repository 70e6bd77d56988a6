"""Ways to read another's row from one's own checkpoints. Each works with the guard off, only."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import least_squares
from scipy.special import expit

from peer.errors import BaygoError
from peer.provision.folder import settle
from peer.study.plan import plan_agent
from peer.study.settings import parse
from tests.totals.members import DEFAULT, OFF, Pair, expansion, patients, products

OTHER = patients(200, seed=99)
off_and_on = pytest.mark.parametrize("floor", [OFF, DEFAULT], ids=["off", "default"])


def shows(sums, row):
    """Whether these sums over "1" and some columns have that row for their mean."""
    columns = [name for name in sums.index if name != "1"]
    return np.allclose(sums[columns] / sums["1"], row[columns].astype(float), rtol=1e-6)


@off_and_on
def test_two_studies_that_differ_by_a_patient_who_lacks_a_column(floor, tmp_path):
    table = patients(600).assign(weight=np.random.default_rng(1).normal(80, 9, 600))
    table.loc[17, "weight"] = np.nan
    first, second = (
        Pair(table, OTHER.assign(weight=OTHER.age**2), floor, tmp_path, features=features)
        for features in ("age,dose,smoker", "age,dose,smoker,weight")
    )
    difference = (products(first.held[-1])["1"] - products(second.held[-1])["1"]).dropna()
    assert shows(difference, table.loc[17]) == (floor is OFF)
    if floor is DEFAULT:
        assert 15 <= difference["1"] <= 31
        assert second.plan.sites["site"].left_out["padding"] == difference["1"] - 1


@off_and_on
@pytest.mark.parametrize("follow", [False, True])
def test_a_numeric_column_with_a_single_one(floor, follow):
    table = patients(300, smokers=0)
    table.loc[5, "smoker"] = 1.0
    if floor is DEFAULT and not follow:
        with pytest.raises(BaygoError, match=r"fewer than 3 .* in smoker\. Leave smoker out"):
            Pair(table, OTHER, floor)
        return
    held = Pair(table, OTHER, floor, follow=follow).held
    assert any(shows(products(each)["smoker"], table.loc[5]) for each in held) == (floor is OFF)


@off_and_on
def test_a_single_event(floor):
    table = patients(300).assign(y="no")
    table.loc[5, "y"] = "yes"
    other = OTHER.assign(y=np.where(np.arange(200) % 20, "no", "yes"))
    pair = Pair(table, other, floor, model="logistic", follow=True)
    if floor is DEFAULT:
        assert not pair.held and pair.site.status().left_out == {"min_rows": 300}
        return
    # The score is the event's row less the sum of p x, to which that of p (1 - p) x is close.
    precision, shift = expansion(pair.held[-1])
    score = shift - precision @ [each.mean for each in pair.member.posterior().estimates().values()]
    found = score + precision[0] * (1 - score[0]) / precision[0, 0]
    features = table.drop(columns="y")
    assert (abs(found[1:] - features.loc[5]) < 0.1 * features.std()).all()


@off_and_on
@pytest.mark.parametrize("change", ["deleted", "corrected", "added"])
def test_a_restart_on_a_file_that_differs_by_one_row(floor, change):
    table = patients(500)
    changed = {
        "deleted": table.drop(index=123),
        "corrected": table.assign(dose=table.dose + (table.index == 123)),
        "added": pd.concat([table, table.loc[[123]]]),
    }[change]
    pair = Pair(table, OTHER, floor)
    pair.start(changed, replacing=change != "added")
    difference = products(pair.held[0]) - products(pair.held[-1])
    sums = difference["dose"].drop("dose") if change == "corrected" else difference["1"]
    assert (bool(sums["1"]) and shows(sums, table.loc[123])) == (floor is OFF)
    assert not pair.site.status().problems


@off_and_on
def test_least_squares_on_many_expansions_of_a_few_rows(floor):
    random = np.random.default_rng(3)

    def visits(count, slopes):
        x = random.normal(size=(count, 2))
        ill = random.random(count) < expit(x @ slopes)
        return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": np.where(ill, "yes", "no")})

    table = visits(12, [0, 0])
    pair, seen = Pair(table, visits(30, [2, 0]), floor, model="logistic", follow=True), []
    # The member's own rows move the point at which the site expands.
    for step, angle in enumerate(np.arange(1, 9) * 1.2):
        slopes = 6 * np.array([np.cos(angle), np.sin(angle)])
        pair.member.instruct(pair.rows(visits(40 * 3**step, slopes)))
        pair.exchange()
        point = [each.mean for each in pair.member.posterior().estimates().values()]
        seen.append((point, expansion(pair.held[-1])[0]))
    points, precisions = map(np.array, zip(*seen, strict=True))
    sums = np.concatenate([products(pair.held[-1]).to_numpy()[None, :3, :3] / 4, precisions])
    points, (left, right) = np.vstack([np.zeros(3), points]), np.triu_indices(3)

    def residuals(flat):
        x = np.column_stack([np.ones(12), flat.reshape(12, 2)])
        p = expit(points @ x.T)
        return ((p * (1 - p)) @ (x[:, left] * x[:, right]) - sums[:, left, right]).ravel()

    starts = random.normal(size=(4, 24))
    fits = [least_squares(residuals, each, method="lm", max_nfev=3000) for each in starts]
    found = min(fits, key=lambda each: each.cost).x.reshape(12, 2)
    errors = np.abs(found[:, None] - table[["a", "b"]].to_numpy()).max(axis=2).min(axis=0)
    if floor is OFF:
        assert errors.max() < 0.15 and np.median(errors) < 0.03
    else:
        assert len(pair.held) == 1 and np.median(errors) > 0.2


@off_and_on
@pytest.mark.parametrize(("term", "unit"), [("pmin(age, 89)", 1), ("I(pmin(age, 89) / 10)", 10)])
def test_two_studies_whose_columns_differ_in_one_row(floor, term, unit, tmp_path):
    table = patients(600).assign(age=lambda rows: rows.age.clip(upper=88))
    table.loc[17, "age"] = 95.0
    first, second = (
        products(
            Pair(table, OTHER, floor, tmp_path, formula=f"y ~ {each} + dose", target=None).held[-1]
        )
        for each in ("age", term)
    )
    sums = (first.iloc[1] - unit * second.iloc[1]).dropna()
    assert shows(sums, table.loc[17]) == (floor is OFF)
    assert floor is OFF or 9 <= first["1"]["1"] - second["1"]["1"] <= 30


@off_and_on
def test_two_tables_whose_groups_differ_in_one_row(floor, tmp_path):
    table = patients(600).assign(planned=np.resize(["a", "b"], 600))
    table["given"] = table.planned.where(table.index != 17, "a")
    totals = []
    for by in ("planned", "given"):
        keys = {"agents": ["site", "member"], "model": "describe", "by": by}
        plan = plan_agent(settle(parse(keys))[0], "site", table, state=tmp_path, floor=floor)
        columns = plan.sites["site"].rows.features
        totals.append(np.bincount(columns[by].positions(["a", "b"]), columns["age"]))
    assert np.isclose(abs(totals[0] - totals[1]), table.age[17]).any() == (floor is OFF)


def test_the_expansions_of_several_studies_add_up(tmp_path):
    table = patients(60).assign(y=np.resize(["no", "yes"], 60))
    settings = {"target": "y", "agents": ["site", "member"], "model": "logistic"}

    def planned(features):
        keys = settle(parse(settings | {"features": features}))[0]
        return plan_agent(keys, "site", table, state=tmp_path, floor=DEFAULT).sites["site"]

    # Five points, at a row for each shared column, the intercept and the target.
    assert [planned(each).spent for each in ("age,dose", "age", "age,dose")] == [0, 15, 0]
    with pytest.raises(BaygoError, match="earlier studies have expanded the same rows"):
        planned("age,dose,smoker")
