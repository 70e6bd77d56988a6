"""Formulas at the sites, against statsmodels' own on the pooled rows."""

import asyncio
import io
import json
import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import peer
from peer.errors import BaygoError
from peer.membership.credentials import Credentials, Identity, Role
from peer.provision.folder import settle
from peer.runtime.transport import open_channel
from peer.study.files import read_network
from peer.study.results import save_posterior
from peer.study.settings import parse
from peer.wire import baygo_pb2 as messages
from peer.wire.baygo_pb2_grpc import SiteStub
from tests.ports import on_free_ports
from tests.regressions import assert_matches
from tests.separate import plans_of, separately

FAMILIES = {
    "linear": sm.families.Gaussian(),
    "logistic": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}
FULL = "y ~ a * C(b, ref='x') + log(c) + b:g + offset(log(t))"
THEIRS = "y ~ a * C(b, Treatment('x')) + np.log(c) + C(b, Treatment('x')):g"


def generated(model, rows=900):
    """The first third has no row of the level x, and the last none of p."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.normal(3, 1, rows), "c": random.gamma(3, size=rows)})
    thirds = [random.choice(list(levels), rows // 3) for levels in ("pq", "pqx", "qx")]
    frame = frame.assign(b=np.concatenate(thirds), g=random.choice(["u", "v"], rows))
    frame = frame.assign(t=random.uniform(20, 200, rows), w=random.uniform(0.3, 1.5, rows))
    predictor = np.log(frame.t) - 5 + 0.3 * frame.a * (frame.b != "q") - 0.2 * np.log(frame.c)
    y = {
        "linear": predictor + random.normal(size=rows) / np.sqrt(frame.w),
        "logistic": random.binomial(1, 1 / (1 + np.exp(-predictor))),
        "poisson": random.poisson(np.exp(predictor)),
        "gamma": random.gamma(4 * frame.w, np.exp(predictor) / 4 / frame.w),
    }
    return frame.assign(y=y[model])


def thirds(frame):
    size = -(-len(frame) // 3)
    return {name: frame[at * size : (at + 1) * size] for at, name in enumerate("ABC")}


def files_of(frame, folder):
    for name, part in thirds(frame).items():
        part.to_csv(folder / f"{name}.csv", index=False)
    return {name: str(folder / f"{name}.csv") for name in "ABC"}


def pooled(formula, frame, model, **more):
    return smf.glm(formula, frame, family=FAMILIES[model], **more).fit(tol=1e-12)


def fit(frame, formula, **options):
    return peer.fit(thirds(frame), formula=formula, **options)


def their_spline(knots):
    """The same curves as `ns`, in another basis."""
    bounds = f"lower_bound={knots[0]}, upper_bound={knots[-1]}"
    return f"cr(c, knots={knots[1:-1]}, {bounds}, constraints='center')"


def unordered(by_term):
    return {frozenset(name.split(":")): each for name, each in by_term.items()}


def assert_equal(estimates, found, skipped="$^"):
    """Term by term, once patsy's names are spelt as ours."""

    def spelt(name):
        name = re.sub(r"C\((\w+)(?:, Treatment\('?\w+'?\))?\)", r"\1", name)
        name = re.sub(r"\[(?:T\.)?(\w+?)(?:\.0)?\]", r"=\1", name.replace("True", "yes"))
        return name.replace("np.", "").replace("Intercept", "intercept").replace(" ** ", "^")

    expected = {spelt(name): (mean, found.bse[name]) for name, mean in found.params.items()}
    ours, theirs = (
        unordered({name: each for name, each in terms.items() if not re.search(skipped, name)})
        for terms in (estimates, expected)
    )
    assert_matches(ours, theirs)


@pytest.mark.parametrize("way", ["open", "masked", "separate"])
@pytest.mark.parametrize("model", FAMILIES)
def test_offsets_weights_and_a_filter_in_each_family(model, way, tmp_path):
    frame = generated(model)
    frame.loc[::40, "w"], frame.loc[::50, "c"] = 0, 0
    options = {"model": model, "row_weights": "w", "where": "c > 0 and not a > 5"}
    if way == "separate":
        results = separately(files_of(frame, tmp_path), target=None, formula=FULL, **options)
    else:
        results = [fit(frame, FULL, privacy=way, **options)]
    used = frame[(frame.c > 0) & (frame.a <= 5) & (frame.w > 0)]
    found = pooled(THEIRS, used, model, offset=np.log(used.t), var_weights=used.w)
    for result in results:
        assert_equal(result.estimates, found)
    predicted = results[0].predict(used.drop(columns=["y", "w"])).columns()
    mean = predicted["p(1)" if model == "logistic" else "mean"]
    expected = found.fittedvalues.to_numpy()
    if model == "logistic":  # the risks of unfamiliar rows move towards a half
        expected = 0.5 + (expected - 0.5) / np.maximum(predicted["novelty"], 1)
    # The predictive also averages over the coefficients.
    np.testing.assert_allclose(mean, expected, rtol=0.06, atol=1e-9)


@pytest.mark.parametrize("privacy", ["open", "masked"])
@pytest.mark.parametrize("model", ["linear", "logistic", "poisson"])
def test_a_formula_beside_an_intercept_for_each_site(model, privacy):
    frame = generated(model).assign(site=np.repeat(list("ABC"), 300))
    result = fit(frame, FULL, model=model, row_weights="w", site_effects="fixed", privacy=privacy)
    found = pooled(f"{THEIRS} + site", frame, model, offset=np.log(frame.t), var_weights=frame.w)
    assert_equal(result.estimates, found, skipped="intercept|site")


@pytest.mark.parametrize(
    "terms",
    [
        "b * g * a",
        "a:b",
        "a + a:b",
        "b / g",
        "b + g + a:b:g",
        "(a + c + b)^2 - a:c",
        "I(a^2) + a + I(a > 3) * c",
        "1",
    ],
)
def test_terms_are_coded_as_statsmodels_codes_them(terms):
    frame = generated("linear")
    found = pooled("y ~ " + terms.replace("^", "**"), frame, "linear")
    assert_equal(fit(frame, f"y ~ {terms}").estimates, found)


def test_a_comparison_may_have_a_reference_level_and_an_array_keeps_its_usual_names():
    frame = generated("linear")
    inputs, found = (
        frame[["a", "c"]].to_numpy(),
        pooled("y ~ np.log(c) + I(a <= 3)", frame, "linear"),
    )
    result = peer.fit((inputs, frame.y), formula="y ~ log(x2) + C(x1 > 3, ref='yes')")
    assert result.estimates["C(x1 > 3)=no"].mean == pytest.approx(found.params["I(a <= 3)[T.True]"])
    np.testing.assert_allclose(result.predict(inputs).prediction.mean, found.fittedvalues)


def test_a_dot_is_the_other_columns_however_they_are_named():
    frame = generated("linear").assign(notes=["3", "x"] * 450, patient_id=range(900))
    named = frame.rename(columns={"c": "Dose (mg)", "a": "A"})
    result = fit(named, "y ~ . - notes - `dose (mg)` + log(`dose (mg)`) + a:g + offset(t)")
    found = pooled("y ~ a + b + g + w + np.log(c) + a:g", frame, "linear", offset=frame.t)
    assert_equal({n.replace("`dose (mg)`", "c"): e for n, e in result.estimates.items()}, found)
    mean = result.predict(named.drop(columns=["notes", "y"])).prediction.mean
    np.testing.assert_allclose(mean, found.fittedvalues)
    with pytest.raises(BaygoError, match="Did you mean 'notes'"):
        fit(frame, "y ~ . - note")


@pytest.mark.parametrize(
    ("name", "model", "ours", "theirs"),
    [
        (
            "fair",
            "logistic",
            "I(affairs > 0) ~ C(occupation, ref=3) + log(age) + C(religious) * yrs_married",
            "I(1 * (affairs > 0)) ~ C(occupation, Treatment(3)) + np.log(age)"
            " + C(religious) * yrs_married",
        ),
        ("engel", "gamma", "foodexp ~ log(income)", "foodexp ~ np.log(income)"),
        (
            "grunfeld",
            "linear",
            "log(invest) ~ firm * log(value)",
            "np.log(invest) ~ firm * np.log(value)",
        ),
    ],
)
def test_public_data(name, model, ours, theirs):
    frame = getattr(sm.datasets, name).load_pandas().data.sample(frac=1, random_state=0)
    frame = frame.replace(r"\W", "", regex=True)
    result, found = fit(frame, ours, model=model), pooled(theirs, frame, model)
    # Student's t has a wider sd than its scale, which is the standard error.
    estimates = {n: type(each)(each.mean, each.scale) for n, each in result.estimates.items()}
    assert_equal(estimates, found)


def test_all_sites_share_a_spline_and_a_saved_result_keeps_its_knots(tmp_path):
    frame = generated("linear").sort_values("c")
    files, new = files_of(frame, tmp_path), frame[:3].assign(c=[-1, 2, 40])
    fit(frame, "y ~ a + g * ns(c, 3)").save(tmp_path / "out")
    named = separately(files, target=None, formula="y ~ a + g * ns(c, knots=[0, 1, 3, 20])")
    quantiles = np.quantile(frame.c, [0, 1 / 3, 2 / 3, 1]).tolist()
    cases = [(peer.load(tmp_path / "out"), quantiles), *((each, [0, 1, 3, 20]) for each in named)]
    for result, knots in cases:
        found = pooled(f"y ~ a + g * {their_spline(knots)}", frame, "linear")
        assert_equal(result.estimates, found, skipped=r"\(|intercept|g=")
        np.testing.assert_allclose(result.predict(new).prediction.mean, found.predict(new))
    for options in ({"follow": True}, {"half_life": 100}, {"algorithm": "diffusion"}):
        with pytest.raises(BaygoError, match=r"same knots.*knots="):
            plans_of(files, target=None, formula="y ~ ns(c, 3)", **options)


@pytest.mark.parametrize(
    ("model", "privacy"), [("linear", "open"), ("logistic", "masked"), ("poisson", "open")]
)
def test_sites_that_read_alone_place_the_knots_by_a_total(tmp_path, model, privacy):
    frame = generated(model).sort_values("c")
    files, new = files_of(frame, tmp_path), frame[:3].assign(c=[-1, 2, 40])
    options = {"target": None, "model": model, "privacy": privacy, "site_effects": "none"}
    options |= {"formula": "y ~ a + g * ns(c, 3) + offset(log(t))"}
    options |= {"validation": True} if model == "logistic" else {}
    knots = np.round(frame.c.mean() + frame.c.std(ddof=0) * np.array([-1.5, -0.5, 0.5, 1.5]), 1)
    found = pooled(
        f"y ~ a + g * {their_spline(knots.tolist())}", frame, model, offset=np.log(frame.t)
    )
    for result in separately(files, **options):
        assert_equal(result.estimates, found, skipped=r"\(|intercept|g=")
    save_posterior(result.saved, tmp_path / "saved.safetensors")
    loaded = peer.load(tmp_path / "saved.safetensors")
    assert loaded.saved.posterior.knots == {"ns(c, 3)": tuple(knots)}
    if model == "linear":
        np.testing.assert_allclose(
            loaded.predict(new).prediction.mean, found.predict(new, offset=np.log(new.t))
        )
    # With the rows at hand `init` writes the same knots, and not the least and greatest values.
    settled, _ = settle(parse({"data": list(files.values()), **options}))
    assert settled.schema.knots == loaded.saved.posterior.knots


def test_the_guard_judges_an_open_spline_by_its_basis(tmp_path):
    """The last site has one row beyond the second knot, which its argument does not show."""
    frame = generated("linear").assign(
        c=np.r_[np.linspace(0, 100, 600), np.linspace(0, 9, 299), 50]
    )
    options = {"target": None, "privacy": "open", "min_rows": 3}
    files = files_of(frame, tmp_path)
    assert separately(files, formula="y ~ c", **options)
    with pytest.raises(BaygoError, match=r"one row stands out from the rest in ns\(c, 3\)"):
        separately(files, formula="y ~ ns(c, 3)", **options)


@pytest.mark.parametrize(
    ("event", "classes"), [("p", "pqx"), ("no", ["no", "yes"]), (0, [0, 1, 2])]
)
def test_the_event_is_modelled_against_all_other_classes(event, classes, tmp_path):
    frame = generated("linear").assign(y=np.random.default_rng(1).choice(list(classes), 900))
    frame = frame.sort_values("y", kind="stable")
    found = pooled("hit ~ a", frame.assign(hit=1 * (frame.y == event)), "logistic")
    alone = separately(files_of(frame, tmp_path), features="a", event=event)
    for result in (fit(frame, "y ~ a", event=event), *alone):
        assert_equal(result.estimates, found)
        risk = result.predict(frame).columns()[f"p({event})"]
        np.testing.assert_allclose(risk, found.fittedvalues, atol=0.01)


def test_rows_excluded_and_rows_lost_are_counted_apart_by_site_and_column(command, tmp_path):
    frame = generated("linear").assign(age=50.0)
    frame.loc[:9, "age"], frame.loc[5:24, "c"], frame.loc[20:29, "g"] = 10, None, None
    frame.loc[300:302, "age"] = None
    options = *files_of(frame, tmp_path).values(), "--formula", "y ~ log(c) + g"
    options += "--where", "age >= 18", "--json"
    answer = json.loads(command("simulate", *options).stdout)
    assert [each["left_out"] for each in answer["agents"]] == [
        {"excluded by --where": 10, "missing c": 15, "missing g": 5},
        {"missing age": 3},
        {},
    ]
    assert answer["missing_values"] == {
        "A": {"c": {"rows": 15, "only_this": 10}, "g": {"rows": 10, "only_this": 5}},
        "B": {"age": {"rows": 3, "only_this": 3}},
    }
    assert re.search(
        r"cost 23 of 890 rows.*Site A.*20 of 290.*--unknown", " ".join(answer["notes"])
    )

    result = fit(frame, "y ~ log(c) + g", unknown="g")
    found = pooled("y ~ np.log(c) + g", filled := frame.fillna({"g": "unknown"}), "linear")
    assert_equal(result.estimates, found)
    np.testing.assert_allclose(result.predict(frame).prediction.mean, found.predict(filled))


@pytest.mark.parametrize(
    ("formula", "options", "problem"),
    [
        ("y ~ I(1 + log(z))", {}, r"site B, row 8: log\(z\) has no finite value where z is 0"),
        ("y ~ a", {"where": "1 / z > 0"}, "1 / z has no finite value"),
        ("y ~ a", {"row_weights": "z - 1"}, "row 8: the weight -1 is negative"),
        ("c ~ a", {"model": "gamma", "row_weights": "w / 1e8"}, r"1e\+08 \* \(w / 1e8\)"),
        ("z ~ offset(t)", {"model": "poisson"}, "on the log scale"),
        ("y ~ log(b)", {}, "'p', which is not a number"),
        ("y ~ C(b, ref='k')", {}, "no usable row in which b is 'k'"),
        ("b ~ a", {"event": "k"}, "no usable row in which b is 'k'"),
        ("b ~ a + offset(c)", {}, "needs two classes"),
        ("y ~ ns(z, 3)", {}, "distinct, rising knots"),
        ("y ~ a", {"unknown": "a"}, "holds numbers"),
        ("y ~ a", {"where": "a == 'high'"}, "never 'high'"),
        ("y ~ a", {"target": "y"}, "takes no --target"),
        ("y ~ a + offset(c)", {"algorithm": "diffusion"}, r"diffusion takes no offset\(\)"),
        ("y ~ a * b", {"algorithm": "baygo-paper"}, "takes no interactions"),
        ("Surv(t, z) ~ a", {"model": "linear"}, r"linear takes no Surv\(\)"),
        ("y ~ C(a):C(c)", {}, "the limit is 1,000"),
    ],
)
def test_refusals_name_their_cause(formula, options, problem):
    frame = generated("linear").assign(z=1.0 * (np.arange(900) != 307))
    with pytest.raises(BaygoError, match=problem):
        fit(frame, formula, **options)


def test_excluded_rows_cost_no_column_and_raise_no_question():
    frame = generated("linear")[["y", "a", "c", "g"]]
    frame = frame.assign(c=frame.c.where(frame.g == "u"), a=frame.a.where(frame.g == "u", -200))
    found = pooled("y ~ a + c", frame[frame.g == "u"], "linear")
    assert_equal(peer.fit(thirds(frame), "y", where="g == 'u'").estimates, found)


def test_agents_refuse_another_formula_but_not_another_spelling(tmp_path):
    files = files_of(generated("linear"), tmp_path)

    def digest(formula="y ~ a + c", **options):
        return plans_of(files, target=None, formula=formula, **options)["A"].study.digest

    assert digest() == digest("y~(a)+`c`")
    others = [digest("y ~ a * c"), digest(where="a > 1"), digest(row_weights="w")]
    assert len({digest(), digest("y ~ a + c + offset(t)"), *others}) == 5


def test_other_algorithms_take_derived_columns():
    frame = generated("linear")
    derived = frame.assign(y=frame.y * 2, c=np.log(frame.c))[frame.a > 2]
    options = {"algorithm": "baygo-paper", "agents": 2, "rounds": 5}
    ours = peer.fit(frame, formula="I(2 * y) ~ log(c)", where="a > 2", **options).estimates
    plain = peer.fit(derived, "y", features=["c"], **options).estimates
    assert ours["log(c)"].mean == pytest.approx(plain["c"].mean)


def test_real_processes_and_a_test_set(command, tmp_path):
    frame = generated("linear")
    frame[:100].to_csv("test.csv", index=False)
    files = files_of(frame, tmp_path).values()
    options = "--formula", FULL, "--where", "a > 2", "--test", "test.csv", "--out", "out"
    answer = json.loads(command("run", *files, *options, "--json").stdout)
    used = frame[frame.a > 2]
    found = pooled(THEIRS, used, "linear", offset=np.log(used.t))
    assert_equal(peer.load("out").estimates, found)
    errors, test = found.resid_response.loc[:99], answer["agents"][0]["test"]
    assert (test["rows"], test["rmse"]) == (len(errors), pytest.approx((errors**2).mean() ** 0.5))


async def test_live_agents_apply_the_formula_to_rows_followed_added_and_predicted(command):
    frame = generated("linear").sample(frac=1, random_state=0)
    for name, part in {"a": frame[:200], "b": frame[200:400], "more": frame[400:600]}.items():
        part.to_csv(f"{name}.csv", index=False)
    first = frame[:400].query("a > 2").c
    knots = np.round(first.mean() + first.std(ddof=0) * np.array([-1.5, 0, 1.5]), 1).tolist()
    options = "--formula", "y ~ a * g + ns(c, 2) + offset(log(t))", "--where", "a > 2", "--follow"
    command("init", "net", "a.csv", "b.csv", *options)
    on_free_ports(path := "net/network.toml")
    used, new = frame[frame.a > 2], frame[:5].drop(columns="y")
    new.to_csv("new.csv", index=False)
    network = read_network(path)
    credentials = Credentials.load(network.credentials, Identity(Role.PREDICTOR))
    async with peer.serve(path, "a") as a, peer.serve(path, "b") as b:
        frame[600:].to_csv("b.csv", index=False, header=False, mode="a")
        await asyncio.to_thread(command, "add-rows", path, "more.csv", "--id", "a")
        async with asyncio.timeout(120):
            while not (
                sum(each.rows for each in (a.report(), b.report())) == len(used)
                and a.report().agreement == b.report().agreement
                and not (a.report().pending or b.report().pending)
            ):
                await asyncio.sleep(0.02)
        done = await asyncio.to_thread(command, "predict", path, "new.csv", "--id", "a")
        async with open_channel(network.members["a"].address, "a", credentials) as channel:
            table = messages.Table(csv=new.to_csv(index=False))
            reply = await SiteStub(channel).Predict(messages.PredictRequest(table=table))
    found = pooled(f"y ~ a * g + {their_spline(knots)}", used, "linear", offset=np.log(used.t))
    expected = found.predict(new, offset=np.log(new.t))
    np.testing.assert_allclose(reply.mean, expected)
    np.testing.assert_allclose(pd.read_csv(io.StringIO(done.stdout))["mean"], expected, rtol=1e-5)
