"""Masked totals among simulated agents: what they come to, and what a member can see of them."""

import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special, stats

from peer.algorithms.rule import Withdrawal
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.errors import BaygoError
from peer.models.evidence import Evidence, Fit
from peer.protocol.messages import Payload, Summary
from peer.provision.folder import settle
from peer.sim.simulator import Faults, Simulation
from peer.study.plan import plan_agent, plan_network
from peer.study.settings import parse
from peer.totals.masking import ring
from peer.wire.parcels import decode_parcel
from tests import regressions
from tests.faults.watching import watching_masks
from tests.problems import plan_for, pooled, regression_sites
from tests.separate import Separate, plans_of

BAD_LINKS = Faults(loss=0.2, duplication=0.2, delay_seconds=0.05)


def masked(sites, faults=None, **options):
    return Simulation(plan_for(sites, **{"privacy": "masked", "min_rows": 3, **options}), faults)


def settled(simulation):
    simulation.run_until(simulation.now + 3)
    return simulation.run()


def overheard(simulation):
    """Every summary and payload from now on."""
    parcels = []

    def tap(sender, receiver, message):
        if isinstance(message, Summary | Payload) and message.body:
            parcels.append(decode_parcel(message.body, 1 << 26))

    simulation.tap = tap
    return parcels


def assert_least_squares(outcome, frame, names=None, first=0):
    expected = sm.OLS(frame.y, regressions.design(frame)).fit()
    for name in names or outcome.agents:
        found = outcome.agents[name].posterior.estimates()
        assert found.keys() == set(expected.params.index)
        for term in expected.params.index[first:]:
            assert found[term].mean == pytest.approx(expected.params[term], rel=1e-8)
            assert found[term].scale == pytest.approx(expected.bse[term], rel=1e-8)


def assert_likelihood_fit(outcome, frame):
    assert outcome.complete and outcome.rows_used == len(frame), outcome.problems
    expected = regressions.reference(frame)
    for agent in outcome.agents.values():
        assert (found := agent.posterior.estimates()).keys() == expected.keys()
        for term, (mean, error) in expected.items():
            assert abs(found[term].mean - mean) < 1e-3 * error
            assert found[term].sd == pytest.approx(error, rel=1e-3)


def with_tiny_sites(frame):
    """Of 0, 1, 2 and 3 rows, beside two that share the rest."""
    ends = [0, 0, 1, 3, 6, len(frame) // 2, len(frame)]
    return {f"s{number}": frame[a:b] for number, (a, b) in enumerate(pairwise(ends))}


def files_of(sites, folder):
    for name, frame in sites.items():
        frame.to_csv(folder / f"{name}.csv", index=False)
    return {name: folder / f"{name}.csv" for name in sites}


def test_least_squares_with_a_timestamp_and_sites_of_one_row():
    frame = regressions.table("poisson", 300, seed=4).assign(y=lambda rows: rows.y + rows.v / 3)
    frame["u"] = (frame.u * 1000).round()
    sites = with_tiny_sites(frame.assign(u=frame.u + 1.7e9))
    outcome = masked(sites, BAD_LINKS, model="linear", site_effects="none").run()
    assert outcome.complete and outcome.as_json()["privacy"] == "masked"
    assert_least_squares(outcome, frame, first=1)


def test_logistic_regression_with_sites_of_nine_rows_or_one_event():
    frame = regressions.table("binary", 600, seed=2, strength=0.4, base=-2)
    events, others = frame[frame.y == "c1"], frame[frame.y == "c0"]
    sites = {"a": others[:9], "b": pd.concat([others[9:60], events[:1]])}
    sites |= regressions.share(pd.concat([others[60:], events[1:]]), "iid", 3)
    assert_likelihood_fit(masked(sites, BAD_LINKS, graph="line").run(), frame)


@pytest.mark.parametrize("model", ["multinomial", "poisson"])
def test_sites_that_each_hold_other_classes(model):
    frame = regressions.table(model, 600, seed=1, strength=0.5)
    family = "poisson" if model == "poisson" else "logistic"
    outcome = masked(
        regressions.share(frame, "by class", 5), model=family, site_effects="none"
    ).run()
    assert_likelihood_fit(outcome, frame)


def test_site_effects_and_interactions_are_as_in_the_open():
    frame = regressions.table("poisson", 400, seed=8, strength=0.3)
    sites = regressions.share(frame, "iid", 5)
    sites = {name: each.assign(y=each.y + 2 * at) for at, (name, each) in enumerate(sites.items())}
    options = {"formula": "y ~ u * kind", "target": None, "model": "linear"}
    found, expected = (
        masked(sites, privacy=each, **options).run().agents["s0"].posterior
        for each in ("masked", "open")
    )
    assert found.site_sd == pytest.approx(expected.site_sd, rel=1e-4) and found.site_sd > 1
    pairs = {term: (each.mean, each.sd) for term, each in expected.estimates().items()}
    regressions.assert_matches(found.estimates(), pairs)


def test_discrete_beliefs_end_at_bayes_rule():
    sites = regression_sites([9, 0, 4, 7], width=1)
    lines = {f"h{k}": {"intercept": 1.5, "x0": slope} for k, slope in enumerate([-1, 0, 1])}
    outcome, rows = masked(sites, hypotheses=lines, noise=4).run(), pooled(sites)
    logs = [stats.norm.logpdf(rows.y, 1.5 + slope * rows.x0, 4).sum() for slope in (-1, 0, 1)]
    for agent in outcome.agents.values():
        found = list(agent.posterior.probabilities.values())
        np.testing.assert_allclose(found, special.softmax(logs), rtol=1e-8)


def test_separate_agents_with_small_cells_use_every_row_by_default(tmp_path):
    random = np.random.default_rng(0)
    counts = {"job": 40, "region": 6}
    frame = pd.DataFrame({name: random.integers(n, size=1200) for name, n in counts.items()})
    frame = frame.map("level {}".format).assign(x=random.normal(size=1200))
    frame["y"] = frame.x + random.normal(size=1200)
    plans = plans_of(files_of(regressions.share(frame, "iid", 8), tmp_path), site_effects="none")
    outcome = Separate(plans).run()
    assert outcome.complete and outcome.rows_used == 1200
    assert_least_squares(outcome, frame)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "masked"),
        ({"model": "poisson"}, "masked"),
        ({"agents": 2}, "open"),
        ({"follow": True}, "open"),
        ({"half_life": 100}, "open"),
        ({"model": "mlp"}, "masked"),
        ({"model": "own:factory"}, "masked"),
        ({"model": "mlp", "agents": 2}, "open"),
        ({"model": "mlp", "follow": True}, "open"),
        ({"model": "mlp", "algorithm": "diffusion"}, "open"),
        ({"algorithm": "diffusion"}, "open"),
        ({"privacy": "open"}, "open"),
        ({"privacy": "masked", "follow": True}, "masked"),
    ],
)
def test_init_settles_auto_from_the_study_alone(options, expected):
    settings, _ = settle(parse({"target": "y", "agents": 3, **options}))
    assert settings.given()["privacy"] == expected


def test_one_machine_and_a_file_from_before_masks_are_open():
    sites = regression_sites([30, 30, 30])
    assert not plan_for(sites, privacy="auto").study.masked
    assert not plan_network(parse({"target": "y"}), sites).study.masked
    older = settle(parse({"target": "y", "agents": list(sites)}))[0] | {"privacy": None}
    assert not plan_agent(older, "s0", sites["s0"]).study.masked
    with pytest.raises(BaygoError, match="set `privacy` to open"):
        masked(sites, algorithm="diffusion")


def test_on_the_wire_a_masked_record_is_noise_and_nothing_else_tells_of_a_site():
    frame = regressions.table("binary", 500, seed=3, strength=0.5)
    simulation = masked(with_tiny_sites(frame), site_effects="none")
    parcels = overheard(simulation)
    with watching_masks() as sent:
        assert simulation.run().complete
    # A leaf of the tree sends its addend as it is, and the others add theirs to such.
    own = {ring.packed(masked).tobytes() for _, _, masked in sent}
    sums, announced = {}, set()
    for parcel in parcels:
        if "stage.sum0.of" in parcel.facts:
            sums[parcel.arrays["stage.sum0.values"].tobytes()] = parcel.facts["stage.sum0.of"][0]
        if parcel.facts.get("origins") and "table" in parcel.arrays:
            ends = parcel.arrays["table"][:, 2].cumsum() // 8
            records = zip(parcel.facts["origins"], pairwise([0, *ends]), strict=True)
            values = parcel.arrays["values"]
            announced |= {values[a:b].tobytes() for name, (a, b) in records if name == "s3"}
            assert not any(word in str(parcel.facts["headers"]) for word in ("kind", "c0"))
    single = {each for each, sites in sums.items() if int(sites, 16).bit_count() == 1}
    assert len(single) > 10 and single <= own
    octets = np.frombuffer(b"".join(single), np.uint8).reshape(-1, ring.BITS // 8)
    words = octets @ 256.0 ** np.arange(ring.BITS // 8)
    for column in octets.T:
        assert stats.chisquare(np.bincount(column, minlength=256)).pvalue > 1e-9
    assert abs(np.corrcoef(words[1:], words[:-1])[0, 1]) < 6 / len(words) ** 0.5
    # The site has three rows. Its announcement starts with a 1, its floor and "not alone".
    assert {tuple(np.frombuffer(each)[:3]) for each in announced} == {(1, 3, 0)}
    assert all(np.frombuffer(each)[3:].min() > 3 for each in announced)


def test_a_level_that_is_rare_over_all_sites_is_refused_and_never_named():
    frame = regressions.table("binary", 300, seed=5)
    frame.loc[:1, "kind"] = "leprosy"
    simulation = masked(regressions.share(frame, "iid", 4))
    parcels = overheard(simulation)
    outcome = simulation.run()
    assert not outcome.complete and outcome.best_informed is None
    assert "a level of kind has fewer than `min_rows` rows" in outcome.shortfall()
    assert not any("leprosy" in json.dumps(parcel.facts) for parcel in parcels)
    steps = {parcel.facts.get("stage.total.state.step") for parcel in parcels}
    assert steps <= {None, "rare", "names", "refused"}


def test_no_sum_is_made_if_one_site_could_take_its_rows_out_and_be_left_with_one():
    sites = regression_sites([40, 40, 40])
    for site, ones in zip(sites.values(), (20, 1, 0), strict=True):
        site["rare"] = (np.arange(40) < ones) * 1.0
    simulation = masked(sites)
    parcels = overheard(simulation)
    outcome = simulation.run()
    assert not outcome.complete and "with some value of rare" in outcome.shortfall()
    assert "model" not in {parcel.facts.get("stage.total.state.step") for parcel in parcels}


def test_newton_steps_stop_when_the_rows_outside_one_site_have_paid_for_no_more():
    frame = regressions.table("binary", 300, seed=7, strength=0.3)[["u", "y"]]
    simulation = masked({"a": frame[:20], "b": frame[20:42], "c": frame[42:200]})
    assert simulation.run().complete
    more = plan_for({"a": frame[200:]}).sites["a"].rows
    for start in range(0, 100, 25):
        simulation.instruct("c", more[start : start + 25])
        outcome = settled(simulation)
    # 42 rows of three columns allow 11 further points, and each fit has taken about four.
    assert "--min-rows 1" in outcome.shortfall() and outcome.best_informed


@pytest.mark.parametrize("seed", range(100, 104))
def test_a_poisson_fit_needs_no_more_points_than_few_rows_allow(seed):
    """The 36 rows outside a site pay for five points. A flat start takes more."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(54, 3)), columns=[*"uvw"])
    frame["y"] = random.poisson(np.exp(1 + frame.to_numpy() @ [0.8, -0.6, 0.5]))
    sites = {f"s{at}": frame[at::3] for at in range(3)}
    outcome = masked(sites, model="poisson", site_effects="none").run()
    assert outcome.complete, outcome.shortfall()
    expected = sm.Poisson(frame.y, sm.add_constant(frame[[*"uvw"]])).fit(disp=False, tol=1e-12)
    found = [each.mean for each in outcome.agents["s0"].posterior.estimates().values()]
    np.testing.assert_array_less(abs(found - expected.params), 1e-3 * expected.bse)


def test_stages_at_one_point_cost_the_rows_one_expansion():
    """The test of the sites and the scoring take dozens of stages, and 42 rows pay for 11."""
    frame = regressions.table("binary", 300, seed=7, strength=0.3)[["u", "y"]]
    sites = {"a": frame[:20], "b": frame[20:42], "c": frame[42:200]}
    outcome = masked(sites, site_effects="auto", validation=True).run()
    assert outcome.complete, outcome.shortfall()


def test_two_sites_with_rows_wait_for_a_third():
    outcome = masked(regression_sites([30, 0, 30])).run()
    assert outcome.best_informed is None and "wait for 3 sites" in outcome.shortfall()


def test_codings_are_compared_in_the_union_and_not_in_the_handshake(tmp_path):
    sites = regression_sites([30, 30, 30])
    for site, low in zip(sites.values(), (0, 0, 1), strict=True):
        site["sex"] = low + np.arange(30) % 2
    simulation = Separate(plans_of(files_of(sites, tmp_path)))
    assert len({agent.specification() for agent in simulation.agents.values()}) == 1
    outcome = simulation.run()
    assert "'0 and 1' at some but '1 and 2' at others" in outcome.shortfall()
    assert "at s2, values of sex is '1 and 2'" in outcome.agents["s2"].report.notes


@pytest.mark.parametrize("backup", [False, True])
def test_a_kill_after_any_step_reuses_no_mask_and_the_study_resumes(backup):
    """With `backup` the site comes back from a checkpoint that is several steps old."""
    sites = regression_sites([30, 2, 30])
    for site in sites.values():
        site["kind"] = np.resize(["a", "b"], len(site))
    victim = "s1" if backup else "s0"
    for steps in range(1, 28):
        with watching_masks():
            simulation, saved = masked(sites, Faults(), site_effects="none"), []

            def kill(agent, simulation=simulation, saved=saved, steps=steps):
                if agent.id == victim and len(saved) < steps:
                    saved.append(simulation._checkpoints.get(victim))
                    if len(saved) == steps:
                        simulation.at(simulation.now + 0.001, lambda: restart(simulation, victim))

            def restart(simulation, victim, saved=saved):
                simulation.crash(victim, wipe=backup)
                if backup and (older := saved[len(saved) // 2]):
                    simulation._checkpoints[victim] = older
                simulation.start(victim)

            simulation.on_step = kill
            outcome = settled(simulation)
        assert outcome.complete
        assert_least_squares(outcome, pooled(sites))


def reach(simulation, name, sums):
    """Runs until that agent holds so many of the model's totals."""
    stages = simulation.agents[name].learner.rule._masked
    while (
        stages.stage.state.facts.get("step") != "model" or stages.stage.state.facts["sums"] < sums
    ):
        simulation.run_until(simulation.now + 0.0002)


def test_a_site_that_is_away_is_named_and_resumes_without_the_earlier_stages():
    frame = regressions.table("binary", 400, seed=6, strength=0.5)
    simulation = masked(regressions.share(frame, "iid", 4), Faults(), graph="complete")
    reach(simulation, "s0", 3)
    simulation.crash("s3")
    assert {each.report.missing for each in settled(simulation).agents.values()} == {("s3",)}
    parcels = overheard(simulation)
    simulation.start("s3")
    assert_likelihood_fit(settled(simulation), frame)
    assert min(each.facts.get("stage.total.state.sums", 9) for each in parcels) >= 3
    simulation.crash("s0"), simulation.crash("s1"), simulation.start("s1")
    assert not any(each.report.missing for each in settled(simulation).agents.values())


def test_a_restart_with_rows_waiting_keeps_the_record_and_needs_no_new_total():
    sites = regression_sites([30, 30, 30])
    simulation = masked(sites, Faults())
    settled(simulation)
    site = simulation.plan.sites["s0"]
    simulation.crash("s0")
    simulation.plan.sites["s0"] = replace(site, rows=site.rows[np.arange(31) % 30])
    with watching_masks() as sent:
        simulation.start("s0")
        outcome = settled(simulation)
    assert outcome.complete and outcome.agents["s0"].report.left_out == {"min_rows": 1} and not sent


def remove(simulation, name):
    simulation.crash(name)
    others = tuple(simulation.agents)
    for each in others:
        roster = simulation._rosters[each]
        simulation.instruct(each, replace(roster, members=others, removed=(name,)))
    return settled(simulation)


@pytest.mark.parametrize(("rows", "goes_on"), [(30, True), (1, False)])
def test_the_study_goes_on_without_a_site_only_if_it_passes_alone(rows, goes_on):
    sites = regression_sites([30, 30, 30, rows])
    simulation = masked(sites, Faults(), graph="complete", site_effects="none")
    assert simulation.run().complete
    with watching_masks() as sent:
        outcome = remove(simulation, "s3")
    assert bool(sent) == goes_on == (not outcome.problems)
    assert_least_squares(outcome, pooled(sites)[: 90 if goes_on else None])


def test_a_small_site_that_never_started_can_be_removed():
    sites = regression_sites([30, 30, 30, 1])
    outcome = remove(masked(sites, Faults(), graph="complete"), "s3")
    assert_least_squares(outcome, pooled(sites)[:90])


def test_a_withdrawal_is_honoured_exactly_however_small_the_site():
    sites = regression_sites([30, 30, 30, 1])
    simulation = masked(sites, BAD_LINKS, site_effects="none")
    assert simulation.run().complete
    for name, left in (("s3", 90), ("s2", 60)):
        simulation.instruct(name, Withdrawal())
        outcome = settled(simulation)
        assert outcome.complete
        assert_least_squares(outcome, pooled(sites)[:left])


def test_added_rows_wait_until_they_pass_the_guard_and_hold_up_nobody():
    sites = regression_sites([30, 30, 2, 60])
    more = plan_for(sites).sites["s3"].rows
    extra, simulation = sites.pop("s3"), masked(sites, BAD_LINKS, site_effects="none")
    assert simulation.run().complete
    simulation.instruct("s2", more[:1])
    simulation.instruct("s0", more[30:])
    outcome = settled(simulation)
    assert outcome.complete and outcome.agents["s2"].report.left_out == {"min_rows": 1}
    assert_least_squares(outcome, pooled({**sites, "": extra[30:]}))
    simulation.instruct("s2", more[1:30])
    assert_least_squares(settled(simulation), pooled({**sites, "": extra}))


def test_rows_that_never_stop_coming_do_not_keep_results_from_any_agent():
    sites = regression_sites([30] * 5)
    simulation, seen = masked(sites, graph="line"), set()
    for _ in range(100):
        for name in sites:
            simulation.instruct(name, simulation.plan.sites[name].rows[:15])
        simulation.run_until(simulation.now + 0.03)
        seen.add(simulation.reports()["s0"].coefficients.get("x0", {}).get("sd"))
    assert len(seen) > 3


@pytest.mark.parametrize(("rows", "counts"), [(30, True), (1, False)])
def test_a_site_that_joins_later_counts_only_if_it_passes_alone(rows, counts):
    sites = regression_sites([30, 30, 30, rows])
    simulation = masked(sites, Faults(), graph="complete")
    simulation.crash("s3")
    for members in (("s0", "s1", "s2"), tuple(sites)):
        for name in members[:3]:
            simulation.instruct(name, replace(simulation._rosters[name], members=members))
        assert_least_squares(settled(simulation), pooled(sites)[:90])
    simulation.start("s3")
    outcome = settled(simulation)
    assert outcome.complete == counts and (counts or "rows of s3 wait" in outcome.shortfall())
    assert_least_squares(outcome, pooled(sites)[: None if counts else 90])


class Mean:
    def __init__(self, count=0.0, total=0.0):
        self.count, self.total = count, total

    def add(self, rows):
        self.count, self.total = self.count + len(rows), self.total + rows.target.sum()

    def evidence(self, others):
        return Evidence("count, total", np.array([self.count, self.total]))

    def is_stale(self, fit):
        return False

    def check(self, header, values):
        if values.shape[1] != 2:
            raise InvalidParcel("not a count and a total")

    def fit(self, groups):
        return Fit(mean := Mean(*groups["count, total"].sum(axis=0)), mean)

    def estimates(self):
        return {}

    def summary(self):
        return Parcel()


class AdditiveMean(Mean):
    additive = True


def test_a_model_of_ones_own_is_masked_if_its_records_add_and_never_goes_open():
    sites, settings = regression_sites([20, 1, 20]), parse({"target": "y", "privacy": "masked"})
    outcome = Simulation(plan_network(settings, sites, factory=AdditiveMean)).run()
    for agent in outcome.agents.values():
        assert agent.posterior.count == 41
        assert agent.posterior.total == pytest.approx(pooled(sites).y.sum(), rel=1e-12)
    with pytest.raises(BaygoError, match="additive = True"):
        Simulation(plan_network(settings, sites, factory=Mean))
