"""Totals in stages: the protocol by itself, and the models of tables on it in the simulator."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import special, stats

from peer.algorithms import baygo
from peer.algorithms.evidence import EvidenceRule
from peer.algorithms.rule import Roster, Withdrawal
from peer.algorithms.selection import Selector
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.sim.simulator import Faults, Simulation
from peer.totals.double_double import DoubleDouble
from peer.totals.stages import Stages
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


def gossip(line, sweeps=200):
    pairs = [*pairwise(line), *((later, earlier) for earlier, later in pairwise(line))]
    for _ in range(sweeps):
        before = [each.version for each in line]
        for taker, giver in pairs:
            if taker.has_news(giver.roster.me, digest := giver.digest()):
                taker.merge(taker.read(giver.server()(taker.request(digest))), giver.roster.me)
            taker.contribute()
        if before == [each.version for each in line]:
            return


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


def test_a_site_that_crashes_is_named_and_resumes_its_stage_without_adding_twice():
    line = [site("a", 0.5), site("b", 0.25), site("c", 0.5)]
    gossip(line, 8)
    saved, asked = line[2].pack(), line[2].computation.asked
    gossip(line[:2])
    assert 0 < asked < 30 and line[0].awaited == ("c",)
    line[2] = site("c", 0.5, state=saved)
    assert_ends_at(line, 1.25)
    assert asked + line[2].computation.asked == 30


def test_two_totals_of_one_stage_give_way_to_one():
    """Each of a and b has an addend of c, which lost its state between the two."""
    a, b, c = site("a", 0.5), site("b", 0.25), site("c", 0.5)
    for taker, giver in [(b, a), (b, c), (a, b), (c, b)]:
        taker.merge(taker.read(giver.pack()))
    again = site("c", np.nextafter(0.5, 1) + 1e-15, state=c.pack())
    for each in (a, b, c, again):
        each.contribute()
    for taker, parcel in [(a, b.pack()), (b, a.pack()), (a, c.pack()), (b, again.pack())]:
        taker.merge(taker.read(parcel))
    assert a.stage.number == b.stage.number == 1 and a.stage.key != b.stage.key
    assert_ends_at([a, b, again], 1.25)


def test_a_bad_stage_is_refused():
    line = [site("a", 0.5), site("b", 0.25), site("c", 0.5)]
    gossip(line, 4)
    taker = max(line, key=lambda each: each.stage.rank)
    good, version = taker.pack(), taker.version
    values, count = good.arrays["stage.values"], len(good.facts["stage.origins"])
    for bad in (
        Parcel({"stage.origins": [f"x{number}" for number in range(count)]}),
        Parcel({"stage.headers": ["other"]}),
        Parcel({"stage.number": 29}),
        Parcel(arrays={"stage.values": np.ones_like(values)}),
    ):
        with pytest.raises(InvalidParcel):
            taker.read(good | bad)
    assert taker.version == version


def make_staged(monkeypatch):
    monkeypatch.setattr(baygo, "EvidenceRule", lambda *given: EvidenceRule(*given[:4], True))


@pytest.fixture
def addends(monkeypatch):
    """Makes every evidence rule staged, and collects the lengths of each stage's addends."""
    lengths, contribute = defaultdict(set), Stages.contribute

    def watched(stages):
        contribute(stages)
        lengths[stages.stage.key] |= set(stages.pack().arrays["stage.table"][:, 2])

    make_staged(monkeypatch)
    monkeypatch.setattr(Stages, "contribute", watched)
    yield lengths
    assert lengths and all(len(each) <= 1 for each in lengths.values())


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
def test_sites_with_other_levels_and_classes_end_at_the_pooled_fit(model, split, addends):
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


def test_a_step_that_overflows_is_halved(addends):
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


def test_least_squares_with_a_timestamp_and_a_level_at_each_site(addends):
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


def test_discrete_beliefs_end_at_bayes_rule(addends):
    sites = regression_sites([9, 0, 4, 7], width=1)
    lines = {f"h{k}": {"intercept": 1.5, "x0": slope} for k, slope in enumerate([-1, 0, 1])}
    outcome, rows = simulate(sites, BAD_LINKS, hypotheses=lines, noise=4), pooled(sites)
    logs = [stats.norm.logpdf(rows.y, 1.5 + slope * rows.x0, 4).sum() for slope in (-1, 0, 1)]
    for agent in outcome.agents.values():
        found = list(agent.posterior.probabilities.values())
        np.testing.assert_allclose(found, special.softmax(logs), rtol=1e-8)


def test_a_withdrawal_takes_its_rows_and_its_level_out(addends):
    frame = regressions.table("binary", 600, seed=5, strength=0.5)
    sites = regressions.share(frame[frame.kind != "c"], "iid", 3) | {"x": frame[frame.kind == "c"]}
    simulation = Simulation(plan_for(sites), BAD_LINKS)
    assert_pooled(simulation.run(), frame)
    simulation.instruct("x", Withdrawal())
    simulation.run_until(simulation.now + 1)
    assert_pooled(simulation.run(), frame[frame.kind != "c"])


@pytest.mark.parametrize("model", ["linear", "logistic"])
@pytest.mark.parametrize("seed", range(6))
def test_crashes_partitions_and_added_rows_end_at_the_pooled_fit(model, seed, addends):
    verdict = run_schedule(seed, model, streams=True)
    assert verdict.complete and verdict.counted_once
    assert verdict.error < (1e-8 if model == "linear" else 1e-3)


def test_the_neighbour_whose_posterior_differs_most_is_followed(addends, monkeypatch):
    choices, select = [], Selector.select

    def watched(selector, job):
        selected = select(selector, job)
        if len(set((kls := selected.divergences).values())) > 1:
            choices.append(kls.get(selected.neighbour) == max(kls.values()))
        return selected

    monkeypatch.setattr(Selector, "select", watched)
    frame = regressions.table("binary", 600, seed=6)
    assert_pooled(simulate(regressions.share(frame, "iid", 8), BAD_LINKS, graph="regular:4"), frame)
    assert len(choices) > 3 and all(choices)
