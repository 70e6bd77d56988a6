"""Kaplan-Meier curves and descriptive tables against statsmodels and pandas on the pooled rows."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from click.testing import CliRunner

import peer
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.cli.main import baygo
from peer.data.rows import Rows
from peer.models.descriptive.cells import GuardedCounts
from peer.models.descriptive.procedure import Disclosure
from peer.models.descriptive.table import Describe
from peer.provision.folder import settle
from peer.study.floor import Floor
from peer.study.plan import plan_agent
from peer.study.settings import parse
from tests.problems import with_data
from tests.separate import Separate, separately
from tests.survival import BAD_LINKS, files_of, patients, simulation

CURVES = {"formula": "Surv(t, e) ~ 1", "by": "arm"}


def content(outcome, key):
    assert outcome.complete, outcome.shortfall()
    first, *others = (agent.posterior.content for agent in outcome.agents.values())
    assert all(each == first for each in others)
    return json.loads(json.dumps(first))[key]


def rounded(frame, curve):
    """Each time goes up to the next at which the curve counts rows of its kind, if there is one."""
    points, times = pd.DataFrame(curve["points"]), frame.t.astype(float)
    for event, kind in enumerate(["censored", "events"]):
        ends = np.append(points.time[points[kind] > 0], 1e9)
        times[frame.e == event] = ends[ends.searchsorted(frame.t[frame.e == event])]
    return frame.assign(t=times)


def assert_curve(curve, frame):
    expected, points = sm.SurvfuncRight(frame.t, frame.e), pd.DataFrame(curve["points"])
    points, shown = points[points.events > 0], expected.surv_times < 1e9
    assert (curve["rows"], curve["events"]) == (len(frame), frame.e.sum())
    np.testing.assert_array_equal(points.time, expected.surv_times[shown])
    np.testing.assert_array_equal(points.at_risk, expected.n_risk[shown])
    np.testing.assert_allclose(points.survival, survival := expected.surv_prob[shown])
    inner = survival > 0
    error, survival = expected.surv_prob_se[shown][inner], survival[inner]
    np.testing.assert_allclose(points.se[inner], error)
    half = 1.959964 * error / survival / -np.log(survival)
    lower = np.exp(-np.exp(np.log(-np.log(survival)) + half))
    np.testing.assert_allclose(points.lower[inner], lower, rtol=1e-6)


def assert_curves(found, frame):
    parts = {arm: rounded(rows, found["groups"][arm]) for arm, rows in frame.groupby("arm")}
    for arm, rows in parts.items():
        assert_curve(found["groups"][arm], rows)
    assert_curve(found["overall"], pd.concat(parts.values()))
    return pd.concat(parts.values())


def test_without_the_guard_times_are_only_rounded_up_to_the_step():
    frame = patients(400, whole_days=False)
    found = content(simulation(frame, BAD_LINKS, **CURVES).run(), "survival")
    assert found["step"] == 1
    assert found["overall"]["points"]["lowest"] == found["overall"]["points"]["lower"]
    assert found["overall"]["points"]["interpolated"] == found["overall"]["points"]["survival"]
    assert (assert_curves(found, frame).t.sort_index() == np.ceil(frame.t)).all()


def test_the_stanford_heart_transplants():
    frame = sm.datasets.heart.load_pandas().data.rename(columns={"survival": "t", "censors": "e"})
    found = peer.fit(frame, formula="Surv(t, e) ~ 1", agents=3).survival
    frame["t"] = np.ceil(frame.t / found["step"]) * found["step"]
    assert_curve(found["overall"], frame)
    assert found["overall"]["median"] == sm.SurvfuncRight(frame.t, frame.e).quantile(0.5)


@pytest.fixture
def counted(monkeypatch):
    """What each site adds to each exact count of the rows in intervals."""
    addends, refined = {}, GuardedCounts.refined

    def watched(cells, *arguments):
        procedure, total, stage = refined(cells, *arguments), None, 0
        while True:
            try:
                request = procedure.send(total)
            except StopIteration as end:
                return end.value
            if hasattr(request.own, "func"):
                key = str(request.own.args), (stage := stage + 1)
                addends.setdefault(key, {})[cells.model.disclosure.site] = request.own()
            total = yield request

    monkeypatch.setattr(GuardedCounts, "refined", watched)
    return addends


def assert_hidden(addends, privacy, least):
    assert len(addends) > 5
    for each in addends.values():
        sites = np.array(list(each.values()))
        seen = sites if privacy == "open" else sites.sum(axis=0) - sites
        assert not ((seen > 0) & (seen < least)).any()


@pytest.mark.parametrize(("privacy", "sites"), [("open", 2), ("masked", 4)])
def test_no_member_can_form_a_small_count_of_events_or_censorings(privacy, sites, counted):
    frame = patients(900, seed=1, sites=sites, whole_days=False)
    outcome = simulation(frame, BAD_LINKS, privacy=privacy, min_rows=4, **CURVES).run()
    times = assert_curves(found := content(outcome, "survival"), frame)
    assert times.groupby(["arm", "e", "t"]).size().min() >= 4
    assert_hidden(counted, privacy, 4)
    for arm, rows in frame.groupby("arm"):
        points = pd.DataFrame(found["groups"][arm]["points"]).query("events > 0")
        exact = sm.SurvfuncRight(rows.t, rows.e)
        truth = exact.surv_prob[exact.surv_times.searchsorted(points.time, "right") - 1]
        assert len(points) > 10 and abs(points.survival - truth)[truth > 0.5].max() < 0.02
        every = pd.DataFrame(found["groups"][arm]["points"]).set_index("time")
        band = every.reindex(np.arange(1.0, points.time.max()), method="ffill")
        truth = exact.surv_prob[exact.surv_times.searchsorted(band.index, "right") - 1]
        assert ((band.lowest <= truth) & (truth <= band.upper)).all()
        earliest, latest = found["groups"][arm]["median_bounds"]
        assert earliest <= np.ceil(exact.quantile(0.5)) <= latest


def test_the_curve_that_is_shown_is_not_raised_by_merged_intervals():
    frame = patients(300, seed=3, whole_days=False)
    result = peer.fit(frame, site="site", privacy="masked", min_rows=3, **CURVES)
    for arm, rows in frame.groupby("arm"):
        exact = sm.SurvfuncRight(rows.t, rows.e)
        points = pd.DataFrame(result.survival["groups"][arm]["points"]).set_index("time")
        points = points.reindex(exact.surv_times, method="ffill").dropna()
        errors = points[["survival", "interpolated"]].sub(exact.surv_prob[-len(points) :], axis=0)
        assert abs(errors.interpolated.mean()) < min(0.05, errors.survival.mean() / 2)
        assert points.interpolated.between(points.lowest, points.upper).all()
        own = result.survival["groups"][arm]["points"]
        assert f"{np.interp(20, own['time'], own['interpolated']):.3f} (" in str(result)


def test_a_group_with_two_events_has_no_curve_and_all_rows_have():
    frame = patients(300, seed=2, sites=2)
    frame.loc[frame[frame.arm == "a"].index[2:], "e"] = 0
    frame.loc[frame[frame.arm == "a"].index[:2], "e"] = 1
    result = peer.fit(frame, site="site", min_rows=3, **CURVES)
    assert not result.survival["groups"] and "no curves by arm" in str(result)
    assert_curve(curve := result.survival["overall"], rounded(frame, curve))


def with_gaps(frame):
    frame = frame.assign(
        stamp=1.7e9 + frame.x.round(2) * 100, kind=np.resize(list("uvw"), len(frame))
    )
    frame.loc[frame.index[::7], "x"] = np.nan
    frame.loc[frame.index[::5], "kind"] = None
    return frame


def assert_view(view, frame, exact=True):
    assert view["rows"] == len(frame) and view["columns"]
    for name, found in view["columns"].items():
        column = frame[name].dropna()
        assert (found["count"], found["missing"]) == (len(column), len(frame) - len(column))
        if "levels" in found:
            shares = {
                level: each["share"] for level, each in found["levels"].items() if each["count"]
            }
            assert shares == pytest.approx(column.value_counts(normalize=True).to_dict())
        elif len(column):
            assert (found["mean"], found["sd"]) == pytest.approx((column.mean(), column.std()))
            expected, sd = column.quantile([0.25, 0.5, 0.75]).to_numpy(), column.std()
            if exact:
                np.testing.assert_allclose(
                    found["quartiles"], expected, atol=1e-12 * sd, rtol=1e-15
                )
            elif "quartiles" in found:
                low, high = np.transpose(found["quartile_bounds"])
                assert (low <= expected).all() and (expected <= high).all()
                np.testing.assert_allclose(found["quartiles"], expected, atol=sd / 4, rtol=0)


def assert_described(found, frame, by, exact=True):
    assert found["overall"]["columns"].keys() == set(frame) - {"site"}
    assert_view(found["overall"], frame, exact)
    labels = frame[by].fillna("(missing)").astype(str)
    assert found["groups"].keys() == set(labels)
    for level, rows in frame.groupby(labels):
        assert_view(found["groups"][level], rows, exact)
    for site, view in found["sites"].items():
        assert_view(view, frame[frame.site == site], exact)


def test_a_table_with_gaps_a_timestamp_and_a_column_that_a_site_lacks():
    frame = with_gaps(patients(200, seed=3, sites=3))
    frame.loc[frame.site == "s1", "age"] = np.nan
    found = content(simulation(frame, BAD_LINKS, model="describe", by="kind").run(), "description")
    assert_described(found, frame, "kind")
    assert found["sites"].keys() == {"s0", "s1", "s2"}


def test_quartiles_of_tied_values_beside_outliers():
    def described(outliers, min_rows):
        frame = pd.DataFrame({"x": np.append(np.resize([0.1, 2.25, 3.3, 7, 7.5], 300), outliers)})
        return peer.describe(frame, min_rows=min_rows).description["overall"]["columns"].get("x")

    assert described([1e11], 1)["quartiles"] == [2.25, 3.3, 7]
    assert described([1e4] * 3, 3)["quartiles"] == [2.25, 3.3, 7]
    # The mean and sd would show a single one.
    assert described([1e6], 3) is None


def test_a_public_table_by_a_column_of_numbers_and_only_some_rows():
    frame = sm.datasets.anes96.load_pandas().data[["popul", "age", "educ", "vote"]].astype(int)
    found = peer.describe(frame, by="vote", where="age > 30").description
    frame = frame[frame.age > 30].assign(vote=frame.vote.astype(str))
    assert_described(found, frame, "vote")


@pytest.mark.parametrize(("privacy", "sites"), [("open", 2), ("masked", 4)])
def test_a_guarded_table_bounds_its_quartiles_and_counts_no_small_cell(privacy, sites, counted):
    frame = with_gaps(patients(600, seed=4, sites=sites)).drop(columns=["t", "stamp"])
    options = {"model": "describe", "by": "arm", "privacy": privacy, "min_rows": 3}
    found = content(simulation(frame, **options).run(), "description")
    assert_described(found, frame, "arm", exact=False)
    assert len(found["sites"]) == sites * (privacy == "open")
    assert_hidden(counted, privacy, 3)


@pytest.mark.parametrize("privacy", ["open", "masked"])
def test_a_rare_level_costs_its_column_and_is_never_named(privacy):
    frame = patients(300, seed=5, sites=3)[["site", "arm", "e"]].assign(ward="north", flag=0)
    frame.loc[0, ["ward", "flag"]] = "hospice", 1
    running, sent = simulation(frame, model="describe", privacy=privacy, min_rows=3), []
    running.tap = lambda sender, receiver, message: sent.append(getattr(message, "body", b""))
    outcome = running.run()
    assert content(outcome, "description")["overall"]["columns"].keys() == {"arm", "e"}
    assert "ward is not shown: a count would be under 3" in outcome.notes
    assert b"hospice" not in b"".join(sent)


def test_separate_agents(tmp_path):
    frame = with_gaps(patients(150, seed=6, sites=3))
    files = files_of(frame, tmp_path)
    for result in separately(files, target=None, **CURVES):
        assert_curves(result.survival, frame)
    for result in separately(files, target=None, model="describe", by="arm", features="x,kind"):
        assert_described(result.description, frame[["site", "x", "kind", "arm"]], "arm")


@pytest.mark.parametrize("privacy", ["open", "masked"])
def test_the_highest_floor_holds_for_all_sites_through_a_crash(privacy, tmp_path):
    files = files_of(frame := patients(900, seed=8, sites=3), tmp_path)
    settings, _ = settle(parse({"agents": list(files), "privacy": privacy, **CURVES}))
    running = Separate(
        {
            name: plan_agent(with_data(settings, name, files[name]), name, floor=Floor(floor))
            for name, floor in zip(files, (1, 7, None), strict=True)
        }
    )
    running.run_until(0.2)
    assert not any(each.agreement and not each.missing for each in running.reports().values())
    running.crash("s1")
    running.run_until(running.now + 1)
    running.start("s1")
    times = assert_curves(content(running.run(), "survival"), frame)
    assert times.groupby(["arm", "e", "t"]).size().min() >= 7


def test_a_state_that_does_not_follow_from_its_totals_is_refused():
    model = Describe(Rows({"x": np.zeros(0)}), Disclosure(1, False, "a", 1), None)
    model.add(Rows({"x": np.arange(9.0)}))
    stages, state = model.in_stages(model.shape()), Parcel()
    while not state.facts.get("final"):
        stages.check(state := stages.advance(state, stages.addend(state)))
    totals = state.arrays["totals"]
    for bad in (totals[:-1], np.append(totals, 1), totals * 0, totals[: len(totals) // 2]):
        with pytest.raises(InvalidParcel):
            stages.check(state | Parcel(arrays={"totals": bad}))


def test_the_command_the_report_and_the_saved_result(tmp_path):
    frame = with_gaps(patients(90, seed=7, sites=2)).drop(columns="stamp")
    frame["arm"] = frame.arm.replace("b", "<b>")
    paths = list(map(str, files_of(frame, tmp_path).values()))
    told = CliRunner().invoke(baygo, ["describe", *paths, "--by", "arm", "--out", tmp_path / "one"])
    assert f"{frame.age.mean():.4g} ({frame.age.std():.4g})" in told.output
    assert "~" not in told.output
    page = (tmp_path / "one/report.html").read_text()
    assert "arm=&lt;b&gt;" in page and "age, median (quartiles)" in page
    saved = peer.load(tmp_path / "one")
    assert (
        json.loads((tmp_path / "one/result.json").read_text())["description"] == saved.description
    )
    assert_described(saved.description, frame, "arm")
    with pytest.raises(peer.BaygoError, match="no model to predict with"):
        saved.predict(frame)
    peer.fit(paths, out=tmp_path / "two", **CURVES)
    assert (tmp_path / "two/report.html").read_text().count('class="curve') == 3
