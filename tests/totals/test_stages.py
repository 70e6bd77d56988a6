"""Totals in stages: the protocol by itself, and the models of tables on it in the simulator."""

from itertools import pairwise
from random import Random

import networkx as nx
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import special, stats

from peer.algorithms import baygo
from peer.algorithms.evidence import EvidenceRule
from peer.algorithms.rule import Roster, Withdrawal
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.sim.simulator import Faults, Simulation
from peer.totals.double_double import DoubleDouble
from peer.totals.encoding import Encoding
from peer.totals.stages import Stage, Stages
from tests import regressions
from tests.faults.schedules import run_schedule
from tests.problems import plan_for, pooled, regression_sites, simulate

BAD_LINKS = Faults(loss=0.2, duplication=0.2, delay_seconds=0.05)


class Powers:
    """Thirty stages, each of which multiplies by the sum of the sites' numbers."""

    def __init__(self, number):
        self.number, self.asked = number, 0

    def length(self, state):
        return 2

    def addend(self, state):
        self.asked += 1
        return DoubleDouble.of(np.array([1, self.number * state.facts.get("product", 1.0)]))

    def advance(self, state, total):
        done = state.facts.get("done", 0) + 1
        return Parcel({"product": float(total.high[1]), "done": done, "final": done == 30})

    def check(self, state):
        state.fact("product", float)


def site(me, number, members="abc", state=None):
    powers = Powers(number)
    stages = Stages(Roster(me, (), tuple(members)), lambda *_: None, lambda headers: powers)
    if state:
        stages.restore(state)
    stages.renew(*(("rows", np.ones(1)) if number else ()))
    return stages


def hear(taker, giver, reachable):
    """Returns what it has fetched, if anything."""
    offer = None
    if taker.has_news(giver.roster.me, digest := giver.digest()):
        taker.merge(taker.read(offer := giver.server()(taker.request(digest))), giver.roster.me)
    taker.contribute()
    taker.route(reachable)
    return offer


def links_of(line):
    """Each way, as the taker, the giver and all that the taker can reach."""
    pairs = [*pairwise(line), *((later, earlier) for earlier, later in pairwise(line))]
    return [(one, other, [b.roster.me for a, b in pairs if a is one]) for one, other in pairs]


def gossip(line, sweeps=400):
    for _ in range(sweeps):
        before = [each.version for each in line]
        fetched = [hear(*link) for link in links_of(line)]
        if before == [each.version for each in line] and not any(fetched):
            return


def about_to_deliver(line, name):
    """The parent of that agent, the agent, and its answer with a partial sum."""
    for taker, giver, reachable in links_of(line) * 20:
        has_news = taker.has_news(giver.roster.me, digest := giver.digest())
        offer = giver.server()(taker.request(digest)) if has_news else Parcel()
        if giver.roster.me == name and "stage.sum0.values" in offer.arrays:
            return taker, giver, offer
        hear(taker, giver, reachable)
    raise AssertionError("no partial sum was offered")


def assert_ends_at(line, total):
    gossip(line)
    assert len({each.version for each in line}) == 1
    assert line[0].stage.final and not line[0].awaited
    assert line[0].stage.state.facts["product"] == pytest.approx(total**30, rel=1e-12)


def test_stages_wait_for_every_site_and_start_again_when_the_sites_change():
    line = [site("a", 0.5), site("b", 0), site("c", 0.75)]
    gossip(line[:2])
    assert line[0].awaited == ("c",) and not line[0].computation.asked
    assert_ends_at(line, 1.25)
    for each in line:
        each.set_roster(Roster(each.roster.me, (), tuple("abcd")))
    line.append(site("d", 0.25, "abcd"))
    assert_ends_at(line, 1.5)
    line[0].withdraw()
    assert_ends_at(line, 1.0)


def test_a_site_that_crashes_is_named_and_resumes_its_stage():
    line = [site("a", 0.5), site("b", 0.25), site("c", 0.5)]
    gossip(line, 8)
    saved, asked = line[2].pack(), line[2].computation.asked
    gossip(line[:2])
    assert 0 < asked < 30 and line[0].awaited == line[1].awaited == ("c",)
    line[2] = site("c", 0.5, state=saved)
    assert_ends_at(line, 1.25)
    assert asked + line[2].computation.asked in (30, 31)


def test_two_totals_of_one_stage_give_way_to_one():
    line = [site("a", 0.5), site("b", 0.25), site("c", 0.5)]
    gossip(line, 8)
    stage = line[0].stage
    for each, product in zip(line[::2], (1.25**20, np.nextafter(1.25**20, 0)), strict=True):
        each._enter(Stage(stage.epoch, 20, Parcel({"product": product, "done": 20})))
    assert_ends_at(line, 1.25)


def test_a_bad_partial_sum_is_refused():
    taker, _, good = about_to_deliver([site("a", 0.5), site("b", 0.25), site("c", 0.5)], "c")
    version = taker.version
    taker.read(good)
    for bad in (
        *(Parcel({"of": [sites]}) for sites in ("0", "8", "-1", "x")),
        Parcel({"signer": "x"}),
        *(Parcel(arrays={"values": each}) for each in (np.ones(4), np.zeros(6), -np.eye(4)[0])),
    ):
        with pytest.raises(InvalidParcel):
            taker.read(good | bad.under("stage.sum0"))
    assert taker.version == version


def test_every_site_learns_why_a_total_is_unusable(monkeypatch):
    def refuse(*given):
        raise InvalidParcel("it is odd")

    monkeypatch.setattr(Powers, "advance", refuse)
    gossip(line := [site("a", 0.5), site("b", 0), site("c", 0.5)])
    told = {(each.problem, each.awaited) for each in line}
    assert told == {("the total of stage 1 is unusable: it is odd", ())}


def test_a_narrow_total_takes_four_bytes_a_number(monkeypatch):
    monkeypatch.setattr(Powers, "encoding", lambda *_: Encoding.narrow(1000), raising=False)
    line = [site("a", 0.5), site("b", 0.25), site("c", 0.5)]
    assert about_to_deliver(line, "c")[2].arrays["stage.sum0.values"].nbytes == 2 * 4
    gossip(line)
    assert line[0].stage.state.facts["product"] == pytest.approx(1.25**30, rel=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_sums_find_a_way_round_dead_links_and_each_side_names_the_sites_that_it_lacks(seed):
    chance, names = Random(seed), "abcdefgh"
    numbers = {name: chance.choice([0, 0.25, 0.25]) for name in names} | {"a": 0.25, "b": 0.25}
    agents = {name: site(name, numbers[name], names) for name in names}
    whole = nx.relabel_nodes(
        nx.connected_watts_strogatz_graph(8, 4, 0.5, seed=seed), dict(enumerate(names))
    )

    def run(graph, sweeps):
        pairs = [*graph.to_directed().edges]
        for _ in range(sweeps):
            for taker, giver in chance.sample(pairs, len(pairs)):
                hear(agents[taker], agents[giver], graph[taker])
            for name in nx.isolates(graph):
                agents[name].contribute(), agents[name].route(())

    run(whole, 6)
    for _ in range(6):
        run(nx.restricted_view(whole, (), chance.sample([*whole.edges], 6)), 1)
        name = chance.choice(names)
        agents[name] = site(name, numbers[name], names, agents[name].pack())
    run(cut := nx.restricted_view(whole, (), nx.minimum_edge_cut(whole, "a", "b")), 15)
    for side in nx.connected_components(cut):
        lacking = tuple(name for name in names if numbers[name] and name not in side)
        assert {agents[name].awaited for name in side} == {lacking}
    assert_ends_at([*agents.values()], sum(numbers.values()))


def make_staged(monkeypatch):
    monkeypatch.setattr(baygo, "EvidenceRule", lambda *given: EvidenceRule(*given[:4], True))


@pytest.fixture
def staged(monkeypatch):
    make_staged(monkeypatch)


def assert_pooled(outcome, frame, names=None):
    assert outcome.complete
    expected = regressions.reference(frame)
    for name in names or outcome.agents:
        found = outcome.agents[name].posterior.estimates()
        assert found.keys() == expected.keys()
        for term, (mean, error) in expected.items():
            assert abs(found[term].mean - mean) < 1e-3 * error
            assert found[term].sd == pytest.approx(error, rel=1e-3)


@pytest.mark.parametrize("split", ["by class", "by level", "tiny"])
@pytest.mark.parametrize("model", regressions.MODELS)
def test_sites_with_other_levels_and_classes_end_at_the_pooled_fit(model, split, staged):
    frame = regressions.table(model, 500, seed=1, strength=0.5)
    family = "poisson" if model == "poisson" else "logistic"
    outcome = simulate(
        regressions.share(frame, split, 5),
        BAD_LINKS,
        model=family,
        graph="line",
        site_effects="none",
    )
    assert_pooled(outcome, frame)


def test_a_step_that_overflows_is_halved(staged):
    frame = regressions.table("poisson", 2000, seed=2, strength=0.3)
    frame.loc[:1, ["u", "v", "kind", "y"]] = 0, 1, "d", 10**6
    outcome = simulate(regressions.share(frame, "iid", 3), model="poisson")
    assert_pooled(outcome, frame)


def test_separation_ends_where_open_totals_do(monkeypatch):
    frame = regressions.table("binary", 200, seed=3).assign(y=lambda rows: (rows.u > 0) * 1)
    sites = regressions.share(frame, "iid", 3)
    expected = simulate(sites).agents["s0"].posterior.estimates()
    make_staged(monkeypatch)
    outcome = simulate(sites)
    assert outcome.complete
    regressions.assert_matches(
        outcome.agents["s0"].posterior.estimates(),
        {term: (each.mean, each.sd) for term, each in expected.items()},
    )


def test_least_squares_with_a_timestamp_and_a_level_at_each_site(staged):
    frame = regressions.table("poisson", 300, seed=4).assign(y=lambda rows: rows.y + rows.v / 3)
    frame["u"] = (frame.u * 1000).round()
    expected = sm.OLS(frame.y, regressions.design(frame)).fit()
    sites = regressions.share(frame.assign(u=frame.u + 1.7e9), "by level", 4)
    outcome = simulate(sites, BAD_LINKS, model="linear")
    assert outcome.complete
    for agent in outcome.agents.values():
        found = agent.posterior.estimates()
        for term in expected.params.index[1:]:
            assert found[term].mean == pytest.approx(expected.params[term], rel=1e-8)
            assert found[term].scale == pytest.approx(expected.bse[term], rel=1e-8)


def test_discrete_beliefs_end_at_bayes_rule(staged):
    sites = regression_sites([9, 0, 4, 7], width=1)
    lines = {f"h{k}": {"intercept": 1.5, "x0": slope} for k, slope in enumerate([-1, 0, 1])}
    outcome, rows = simulate(sites, BAD_LINKS, hypotheses=lines, noise=4), pooled(sites)
    logs = [stats.norm.logpdf(rows.y, 1.5 + slope * rows.x0, 4).sum() for slope in (-1, 0, 1)]
    for agent in outcome.agents.values():
        found = list(agent.posterior.probabilities.values())
        np.testing.assert_allclose(found, special.softmax(logs), rtol=1e-8)


def test_a_withdrawal_takes_its_rows_and_its_level_out(staged):
    frame = regressions.table("binary", 600, seed=5, strength=0.5)
    sites = regressions.share(frame[frame.kind != "c"], "iid", 3) | {"x": frame[frame.kind == "c"]}
    simulation = Simulation(plan_for(sites), BAD_LINKS)
    assert_pooled(simulation.run(), frame)
    simulation.instruct("x", Withdrawal())
    simulation.run_until(simulation.now + 1)
    assert_pooled(simulation.run(), frame[frame.kind != "c"])


@pytest.mark.parametrize("model", ["linear", "logistic"])
@pytest.mark.parametrize("seed", range(3))
def test_crashes_partitions_and_added_rows_end_at_the_pooled_fit(model, seed, staged):
    verdict = run_schedule(seed, model, streams=True)
    assert verdict.complete and verdict.counted_once
    assert verdict.error < (1e-8 if model == "linear" else 1e-3)
