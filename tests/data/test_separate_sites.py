"""Agents that see only their own files give what `simulate` gives, or stop and say why."""

import asyncio
import json
from collections import Counter
from contextlib import AsyncExitStack

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import peer
from peer.errors import BaygoError
from peer.provision.folder import create, settle
from peer.study.floor import ONE_OWNER
from peer.study.plan import plan_agent, plan_network
from peer.study.results import claim_folder
from peer.study.settings import parse
from tests.ports import on_free_ports
from tests.problems import with_data
from tests.separate import plans_of, separately
from tests.stored.samples import agreed

ANSWERS = [(0, 1), ("no", "yes"), ("N", "Y"), ("FALSE", "TRUE"), (1, 2), ("0.0", "1.0"), (5, 10)]
CATEGORIES = [
    [("Ltd", "Plc", "Inc"), ("Ltd.", "PLC", "inc"), ("ltd", "Plc.", "Inc")],
    [("AA", "Aa", "aa"), ("AA", "Aa", "Aa"), ("aa", "Aa", "aa")],
    [("Y", "N", "N"), ("Y", "N", "U"), ("yes", "no", "no"), (1, 0, 0), ("yes", "none", "yes")],
    [("yes", "no", "maybe"), ("Yes", "No", "No"), ("yes", "no", "-")],
    [(5, 10, 20), ("5.0", "10.0", "20.0"), ("low", "mid", "high")],
    [(0, 1, 1), (1, 2, 2)],
]


def messy_sites(seed):
    """Sites mostly write alike, so that a fair share of the networks can agree."""
    random = np.random.default_rng(seed)

    def styles(options):
        usual, other = random.integers(len(options), size=2)
        return [options[usual if random.random() < 0.7 else other] for _ in range(3)]

    outcome = random.choice(["number", "classes", "classes", "rating", "count"])
    answers, spellings = styles(ANSWERS), styles(CATEGORIES[random.integers(len(CATEGORIES))])
    shares = styles([0, 0, 0, 0.1, 0.3, 0.7, 1])
    names, size = styles([0, 0, 0, 15, 10_000]), random.choice([25, 60, 120])
    for site in range(3):
        rows = size + site
        x, noise = random.normal(size=(2, rows)).round(2)
        level = random.permutation(np.arange(rows) % 3)
        y = {
            "number": x + level + noise,
            "classes": np.array(answers[site])[(x + 2 * noise > 0) * 1],
            "rating": (2 + x + noise).round().clip(0, 5),
            "count": random.poisson(np.exp(x / 2)),
        }[outcome]
        table = pd.DataFrame(
            {"x": x, "twice": 2 * x, "k": np.array(spellings[site])[level], "y": y}
        )
        table["z"] = pd.Series(random.normal(size=rows)).mask(random.random(rows) < shares[site])
        if names[site]:
            table["name"] = [f"name {n}x" for n in random.integers(names[site], size=rows)]
        yield table[random.permutation(table.columns)], random.choice(["", "NA", ".a", "#NULL!"])


def test_on_messy_tables_they_equal_simulate_or_name_an_option(tmp_path):
    endings = Counter()
    for seed in range(30):
        files = {name: tmp_path / f"{name}.csv" for name in "abc"}
        for path, (table, mark) in zip(files.values(), messy_sites(seed), strict=True):
            table.to_csv(path, index=False, na_rep=mark)
        # Small sites cannot choose between linear and Poisson, so most networks are told.
        options = {"min_rows": 1} | (
            {"model": "linear"} if seed % 3 and table.y.nunique() > 2 else {}
        )
        try:
            results = separately(files, **options)
        except BaygoError as error:
            assert "--" in str(error) or "`init`" in str(error), (seed, error)
            endings["stopped"] += 1
            continue
        whole = peer.fit(list(files.values()), "y", **options)
        predicted = whole.predict(files["c"]).columns()
        for result in results:
            assert list(result.estimates) == list(whole.estimates), seed
            for name, estimate in whole.estimates.items():
                assert abs(result.estimates[name].mean - estimate.mean) < 0.01 * estimate.sd, seed
            own = result.predict(files["c"]).columns()
            name = "mean" if "mean" in own else list(own)[1]
            np.testing.assert_allclose(own[name], predicted[name], 0.01, 0.01, err_msg=str(seed))
        endings["equal"] += 1
    assert endings["equal"] >= 9 and endings["stopped"] >= 3


def clinics(rows=120):
    random = np.random.default_rng(0)
    x, firm = random.normal(size=rows), random.choice(["Ltd", "Plc"], rows)
    y = (random.logistic(size=rows) < x) * 1
    return pd.DataFrame({"clinic": np.resize(list("abc"), rows), "x": x, "firm": firm, "y": y})


def new_network(folder, **options):
    create(parse({"target": "y", "agents": "a,b,c", **options}), folder, {})
    on_free_ports(folder / "network.toml")
    return folder


async def test_on_real_sockets_with_0_and_1_at_one_site_and_no_and_yes_at_another(tmp_path):
    whole, network = clinics(), new_network(tmp_path / "net")
    tables = {name: rows.drop(columns="clinic") for name, rows in whole.groupby("clinic")}
    tables["c"] = (
        tables["c"].assign(y=tables["c"].y.map({0: "no", 1: "yes"})).replace("Ltd", "Ltd.")
    )
    async with AsyncExitStack() as stack:
        agents = {
            name: await stack.enter_async_context(peer.serve(network, name, table))
            for name, table in tables.items()
        }
        result = await agreed(agents, len(whole))
    # A Bayesian prediction is a little nearer one half than that at the estimate.
    expected = smf.logit("y ~ x + firm", whole).fit(disp=0).predict(whole[whole.clinic == "c"])
    np.testing.assert_allclose(result.predict(tables["c"]).columns()["p(yes)"], expected, atol=0.02)


@pytest.mark.parametrize("sharing", [{"site": "clinic"}, {"agents": "a,b,c"}])
def test_each_agent_takes_its_own_rows_of_the_file_that_init_read(sharing, tmp_path):
    clinics().to_csv(path := tmp_path / "all.csv", index=False)
    settings, _ = settle(parse({"target": "y", "data": str(path), **sharing}))
    plans = [plan_agent(with_data(settings, name, path), name, floor=ONE_OWNER) for name in "abc"]
    taken = [site.rows.features["x"] for plan in plans for site in plan.sites.values()]
    np.testing.assert_allclose(np.sort(np.concatenate(taken)), np.sort(clinics().x))


def test_a_file_of_other_sites_rows_is_refused(tmp_path):
    clinics().to_csv(path := tmp_path / "all.csv", index=False)
    with pytest.raises(BaygoError, match="no rows of d: column 'clinic' names a, b, c"):
        plans_of(dict.fromkeys("ad", path), site="clinic")


def ratings():
    """By default it is linear, and `scan` is dropped."""
    table = clinics().drop(columns="clinic")
    return table.assign(y=np.arange(len(table)) % 6, scan=(table.x**2).where(table.index < 50))


async def test_an_agent_keeps_the_model_and_features_of_its_checkpoint(tmp_path):
    network = new_network(tmp_path / "net", privacy="open")  # one agent alone has a result
    text = (path := network / "network.toml").read_text()
    path.write_text('model = "poisson"\nfeatures = "x,firm,scan"\n' + text)
    async with peer.serve(network, "a", ratings()) as agent:
        before = await agreed_alone(agent, network)
    path.write_text(text)
    async with peer.serve(network, "a", ratings()) as agent:
        assert (await agreed_alone(agent, network)).estimates.keys() == before.estimates.keys()
        assert agent.agent.study.model.name == "poisson"


async def agreed_alone(agent, network):
    async with asyncio.timeout(60):
        while not (agent.report().rows and any(network.glob("state/a/checkpoint-*"))):
            await asyncio.sleep(0.02)
    return await agent.result()


def test_a_run_of_format_1_keeps_the_defaults_of_its_day(tmp_path):
    options = {"target": "y", "out": tmp_path}
    then = parse({**options, "model": "poisson", "features": "x,firm,scan"})
    claim_folder(plan_network(then, [ratings()]), tmp_path)
    assert plan_network(parse(options), [ratings()]).study.model.name == "linear"
    path = tmp_path / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 1}))
    claim_folder(plan := plan_network(parse(options), [ratings()]), tmp_path)
    assert (plan.study.model.name, plan.study.schema.features) == ("poisson", ("x", "firm", "scan"))


async def test_a_follower_takes_its_own_rows_of_a_shared_file(tmp_path):
    clinics().to_csv(path := tmp_path / "all.csv", index=False)
    network = new_network(tmp_path / "net", data=str(path), site="clinic", follow=True)
    text = (file := network / "network.toml").read_text()
    file.write_text(text.replace("[members.a]", f"[members.a]\ndata = '{path}'"))
    async with peer.serve(network, "a") as agent:
        await agreed_alone(agent, network)
        assert agent.report().rows == 40
