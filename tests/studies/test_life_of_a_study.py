"""From the submission to the result and the stop, for each kind of model."""

import asyncio
import json
import threading

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from click.testing import CliRunner

import peer
from peer.cli.main import baygo
from peer.errors import BaygoError
from tests.export import runtime
from tests.faults.cluster import until
from tests.studies.sites import LINE, assert_pooled, patients


async def run(*arguments, status=0):
    done = await asyncio.to_thread(CliRunner().invoke, baygo, list(map(str, arguments)))
    assert done.exit_code == status, (done.output, done.exception)
    return done.stdout if status == 0 else done.output + str(done.exception)


async def test_sites_that_cannot_take_part_say_why_and_relay_for_the_others(sites_of):
    sites = sites_of("abcd", graph="line")
    sites.tables["b"] = sites.tables["b"].drop(columns="sex")
    sites.tables["c"] = sites.tables["c"].astype({"age": object})
    sites.tables["c"].loc[7, "age"] = "Jane Doe"
    await sites.start()
    result = await sites.ask("costs", privacy="open", **LINE)
    assert not result.complete and result.outcome.rows_used == 300
    assert result.outcome.coverage().endswith("2 of 4 sites (without b, c)")
    assert_pooled(result, [sites.tables[name] for name in "ad"])
    assert result.outcome.as_json()["absent"]["b"] == "its data set has no column 'sex'"
    assert "Jane" not in json.dumps([result.outcome.as_json(), await sites.operator.show("costs")])
    assert "Jane" in (await sites.officer("c").show("costs"))["problem"]

    chosen = await sites.ask("chosen", sites="a,b,d", privacy="open", **LINE)
    assert not chosen.complete and "b takes no part" in chosen.outcome.shortfall()
    assert_pooled(chosen, [sites.tables[name] for name in "ad"])
    assert "chosen" in sites["c"].studies
    assert {e["kind"] for e in await sites.entries("c") if e["study"] == "chosen"} == {"result"}
    with pytest.raises(BaygoError, match=r"masks need 3 sites.*--privacy open"):
        await sites.ask("masked", **LINE)
    with pytest.raises(BaygoError, match="offers no data set 'staff': --data-set takes patients"):
        await sites.ask("staff", data_set="staff", **LINE)


async def test_a_relay_that_cannot_start_is_named_until_it_can(sites_of, monkeypatch):
    monkeypatch.setattr("peer.runtime.study_client._PATIENCE_SECONDS", 0.2)
    sites = sites_of("abc", graph="line")
    await sites.start()
    (obstacle := sites["b"].host.state / "studies").touch()
    result = await sites.ask("costs", sites="a,c", privacy="open", **LINE)
    assert not result.complete
    assert "b cannot relay the study: cannot keep state in" in result.outcome.shortfall()
    obstacle.unlink()
    await until(lambda: sites["a"].host.register.find("costs").state()[0] == "complete")
    result = await sites.operator.result("costs")
    assert result.complete
    assert_pooled(result, [sites.tables[name] for name in "ac"])


async def test_a_refusal_of_a_spline_is_logged_without_a_traceback(sites_of, caplog):
    sites = sites_of("ab")
    # One row of b lies beyond the inner knots, and so has a basis function to itself.
    sites.tables["a"]["age"] = np.linspace(0, 100, 150)
    sites.tables["b"]["age"] = np.append(np.linspace(0, 9, 149), 40)
    await sites.start()
    options = LINE | {"formula": "cost ~ ns(age, 3)"}
    await sites.operator.submit("curve", privacy="open", **options)
    await until(lambda: "fewer knots" in caplog.text, lambda: caplog.text)
    assert "Traceback" not in caplog.text


async def test_sites_agree_on_a_reading_or_name_the_option_that_settles_it(sites_of):
    sites = sites_of("ab")
    a, b = (sites.tables[name][["age", "died", "visits"]].copy() for name in "ab")
    a["smokes"], b["smokes"] = np.tile([0, 1], 75), np.tile(["no", "yes", "no"], 50)
    a["ward"], b["ward"] = np.tile([1, 2, 3], 50), np.tile(["east", "west"], 75)
    a["extra"], b["visits"] = np.arange(150.0) ** 0.5, b.visits + 0.5
    sites.tables = {"a": a.drop(columns="ward"), "b": b.rename(columns={"age": "AGE"})}
    await sites.start(min_rows=1)
    result = await sites.ask("deaths", target="died", site_effects="none")
    pooled = pd.concat([a, b.assign(smokes=b.smokes == "yes")]).astype({"smokes": float})
    expected = smf.logit("died ~ age + visits + smokes", pooled).fit(disp=0).params
    assert list(result.estimates) == ["intercept", "age", "visits", "smokes=yes"]
    assert [each.mean for each in result.estimates.values()] == pytest.approx(expected, rel=0.05)
    assert "The column 'extra' is left out: it is not at b." in result.notes
    with pytest.raises(BaygoError, match=r"model is .* at .*again with --model"):
        await sites.ask("visits", target="visits", features="age")
    await sites.stop("a")
    sites.tables["a"] = a
    await sites.start("a", min_rows=1)
    with pytest.raises(BaygoError, match=r"'ward' is .*again with --categorical"):
        await sites.ask("wards", target="died", features="ward")


async def test_commands_take_a_study_which_outlasts_restarts_and_its_stop(sites_of, tmp_path):
    sites, hq = sites_of("abc"), tmp_path / "hq"
    await sites.start()
    for name in ("costs", "again"):
        await sites.ask(name, **LINE)
    await sites.operator.submit("costs", **LINE)
    with pytest.raises(BaygoError, match="another study named costs"):
        await sites.operator.submit("costs", target="died")
    (more := patients(9, 60)).to_csv(path := tmp_path / "more.csv", index=False)
    await run("add-rows", hq, path, "--id=a", "--study=costs")
    await sites.stop()
    await sites.start(approve="manual")
    everyone = [*sites.tables.values(), more]
    assert_pooled(await sites.operator.result("costs", timeout=120), everyone)
    assert_pooled(await sites.operator.result("again", timeout=120), sites.tables.values())
    assert json.loads(await run("status", hq, "--study=costs", "--json"))["complete"]
    predicted = json.loads(await run("predict", hq, path, "--id=b", "--study=costs", "--json"))
    fit = smf.ols(LINE["formula"], pd.concat(everyone, ignore_index=True)).fit()
    assert [each["mean"] for each in predicted["predictions"]] == pytest.approx(fit.predict(more))
    await run("export", hq, tmp_path / "costs.onnx", "--study=costs")
    assert runtime.run(tmp_path / "costs.onnx", more)["mean"] == pytest.approx(fit.predict(more))

    text = await asyncio.to_thread(lambda: list(sites["a"]._metrics.collect()))
    (rows,) = (each for each in text if each.name == "baygo_rows")
    assert {s.labels["study"]: s.value for s in rows.samples} == {"costs": 210, "again": 150}

    await run("study", "stop", hq, "costs")
    await until(lambda: not any("costs" in sites[name].studies for name in "abc"))
    await sites.stop("ab")
    await run("result", hq, "--study=costs", "--out", out := tmp_path / "out")
    assert_pooled(peer.load(out), everyone)
    assert "510" in (out / "report.html").read_text()
    assert json.loads((out / "result.json").read_text())["rows_used"] == 510
    listed = json.loads(await run("study", "list", hq, "--json"))["studies"]
    assert [each["name"] for each in listed if each["state"] == "stopped"] == ["costs"]


async def test_a_withdrawal_or_a_rejection_touches_one_study(sites_of, tmp_path):
    sites = sites_of("abc")
    await sites.start("ab")
    await sites.start("c", approve="manual")
    for name in ("one", "two"):
        await sites.operator.submit(name, privacy="open", **LINE)
    await sites.heard_of("two")
    await sites.officer("c").approve("one")
    await sites.officer("c").reject("two", "not covered by consent")
    assert_pooled(await sites.operator.result("one", timeout=120), sites.tables.values())
    await run("withdraw", tmp_path / "a", "--id=a", "--study=one", "--yes")
    await until(lambda: sites["a"].runner("one").participant.learner.status.withdrawn)
    assert_pooled(await sites.operator.result("one", timeout=120), map(sites.tables.get, "bc"))
    two = await sites.operator.result("two", timeout=120)
    assert_pooled(two, map(sites.tables.get, "ab"))
    assert not two.complete and "not covered by consent" in two.outcome.shortfall()
    assert "withdrawal" in [each.get("kind") for each in await sites.entries("a")]


async def test_every_kind_of_model_gives_what_run_gives(sites_of, tmp_path):
    pytest.importorskip("torch")
    sites = sites_of("abc")
    for name, level in zip("abc", "xyz", strict=True):
        sites.tables[name]["ward"] = np.tile(["all", level], 75)
    await sites.start()
    (table := tmp_path / "lines.csv").write_text("name,intercept,age\nlow,0,19.9\nhigh,0,20.1\n")
    (basis := tmp_path / "basis.csv").write_text("site,v\na,1\nb,1\nc,1\n")
    line, net = {"target": "cost", "features": "age"}, {"hidden": 4, "rounds": 3}
    few = line | {"rounds": 5}
    studies = {
        "cox": {"formula": "Surv(days, died) ~ age + sex"},
        "curves": {"formula": "Surv(days, died) ~ 1", "by": "sex", "privacy": "open"},
        "table": {"model": "describe", "features": "sex", "by": "died"},
        "discrete": line | {"hypotheses": table, "noise": 50},
        "paper": few | {"algorithm": "baygo-paper"},
        "diffusion": few | {"algorithm": "diffusion", "graph": "line"},
        "subspace": few | {"algorithm": "subspace", "subspace": basis},
        "mlp": {"model": "mlp", "target": "ward", "features": "age,sex"} | net,
        "maml": line | net | {"algorithm": "dif-maml", "task": "ward", "model": "mlp"},
    }
    for name, options in studies.items():
        await sites.operator.submit(name, **options)
    for name, options in studies.items():
        result = await sites.operator.result(name, timeout=120)
        await asyncio.to_thread(result.save, tmp_path / name)
        assert (tmp_path / name / "report.html").stat().st_size > 2000
        assert result.outcome.ending in ("converged", "rounds"), (name, result)
        if name not in ("mlp", "maml"):
            pooled = await asyncio.to_thread(peer.fit, sites.tables, **options)
            found, expected = (
                {term: each.mean for term, each in one.at("b").estimates.items()}
                for one in (result, pooled)
            )
            assert found == pytest.approx(expected, rel=1e-6), name
    classes = peer.load(tmp_path / "mlp").predict(sites.tables["a"]).prediction.classes
    assert classes == ("all", "x", "y", "z")


async def test_social_learning_reads_each_sites_own_columns_and_stream(sites_of, tmp_path):
    sites, whole, seen = sites_of("ab"), patients(1, 300), patients(2, 12)
    for name, column in (("a", "age"), ("b", "cost")):
        sites.tables[name] = whole[[column, "died"]]
        seen[[column]].to_csv(stream := tmp_path / name / "stream.csv", index=False)
        offered = {"default": sites.tables[name], "today": stream}
        await sites.start(name, data_sets=offered)
    result = await sites.ask("watch", target="died", algorithm="social", stream="today")
    assert [len(each["decisions"]) for each in result.outcome.as_json()["agents"]] == [12, 12]
    assert "beliefs" in [each.get("kind") for each in await sites.entries("a")]


async def test_a_long_neural_study_does_not_hold_up_a_regression(sites_of):
    pytest.importorskip("torch")
    sites = sites_of("ab")
    await sites.start()
    endless = {"hidden": 4, "algorithm": "diffusion", "rounds": 10**6}
    await sites.operator.submit("long", target="died", features="age", model="mlp", **endless)
    await until(lambda: all("long" in sites[name].studies for name in "ab"))
    # One of its steps lasts for as long as the regression does.
    learner, inside, freed = sites["a"].runner("long").participant.learner, *_events()
    step = learner.run
    learner.run = lambda job: (inside.set(), freed.wait(200), step(job))[-1]
    try:
        await until(inside.is_set)
        assert_pooled(await sites.ask("quick", **LINE), sites.tables.values())
    finally:
        freed.set()


def _events():
    return threading.Event(), threading.Event()
