from dataclasses import replace
from random import Random

import pytest

from peer.sim.simulator import Faults, Simulation
from tests.faults.schedules import TOLERANCES, run_schedule
from tests.faults.stream_schedules import LOSSES, Cluster, Site, rows_of, run_stream_schedule
from tests.problems import plan_for, regression_sites

# Seeds that the benchmark does not use.
FIRST = 1_000_000


@pytest.mark.parametrize(
    ("model", "streams", "count"),
    [("linear", False, 25), ("linear", True, 10), ("logistic", False, 4), ("logistic", True, 4)],
)
def test_every_schedule_of_faults_ends_at_the_pooled_fit(model, streams, count):
    for seed in range(FIRST, FIRST + count):
        verdict = run_schedule(seed, model, streams)
        assert verdict.complete and verdict.counted_once, seed
        assert verdict.error <= TOLERANCES[model], seed


@pytest.mark.parametrize("model", ["linear", "logistic"])
def test_under_masks_every_schedule_ends_exact_or_with_the_guards_reason(model):
    seeds, options = range(FIRST, FIRST + 4), {"model": model, "privacy": "masked"}
    verdicts = [run_schedule(seed, min_rows=3, **options) for seed in seeds]
    verdicts += [run_schedule(seed, streams=True, **options) for seed in seeds[:2]]
    made = [each for each in verdicts if not each.refusal]
    assert len(made) > 4 and all(each.complete and each.counted_once for each in made)
    assert max(each.error for each in made) <= (1e-8 if model == "linear" else 1e-3)


def test_under_masks_lost_rows_are_reported_and_count_again_once_mended():
    verdicts = [run_stream_schedule(seed, privacy="masked") for seed in range(FIRST, FIRST + 2)]
    assert all(each.complete and each.counted_once and each.error <= 1e-8 for each in verdicts)
    assert sum(each.happened["losses reported"] for each in verdicts)


def test_each_row_counts_once_or_is_reported_lost_whatever_befalls_files_and_state():
    to_come = {*LOSSES, "refused batches", "renames", "truncations", "replacements"}
    for seed in range(FIRST, FIRST + 12):
        verdict = run_stream_schedule(seed)
        assert verdict.complete and verdict.counted_once, seed
        assert verdict.error <= TOLERANCES["linear"], seed
        if not (to_come := to_come - set(+verdict.happened)):
            break
    assert not to_come


@pytest.mark.parametrize("restored", [1, 2, 4])
def test_sites_that_are_restored_and_cut_off_do_not_publish_over_a_later_record(restored, tmp_path):
    tables = regression_sites([6] * 5)
    sites = {name: Site(tmp_path / name, False, [each.to_numpy()]) for name, each in tables.items()}
    cluster, names = (
        Cluster(plan_for(tables, graph="line"), Faults(), sites),
        list(sites)[:restored],
    )
    cluster.run_until(5)
    backups = {name: cluster.back_up(name) for name in names}
    cluster.intakes["s0"].add("", rows_of(tables["s1"].to_numpy()), {})
    cluster.run_until(10)
    cluster.partition(names)
    for name in names:
        cluster.crash(name)
        cluster.damage(name, True, True, backups[name])
        cluster.start(name)
    for table in tables.values():
        cluster.intakes["s0"].add("", rows_of(table.to_numpy() + 1), {})
        cluster.run_until(cluster.now + 1)
    assert cluster.reports()["s0"].rows == 36
    cluster.partition(())
    cluster.run_until(cluster.now + 30)
    assert cluster.reports()["s0"].rows == 12 and list(cluster.problems()) == ["s0"]


@pytest.mark.parametrize("algorithm", ["baygo-paper", "uniform"])
def test_lockstep_never_locks_whoever_crashes_or_is_cut_off(algorithm):
    plan = plan_for(regression_sites([6] * 4), algorithm=algorithm, rounds=12, graph="ring")
    for seed in range(8):
        chance = Random(seed)
        seeded = replace(plan, study=replace(plan.study, seed=seed))
        simulation = Simulation(seeded, Faults(0.1, 0.1, 0.05))
        for _ in range(3):
            simulation.run_until(simulation.now + chance.uniform(0, 1))
            name, crashes = chance.choice(list(plan.sites)), chance.random() < 0.6
            if crashes:
                simulation.crash(name, wipe=chance.random() < 0.5)
            else:
                simulation.partition([name])
            simulation.run_until(simulation.now + 10 ** chance.uniform(-2, 1.1))
            simulation.start(name) if crashes else simulation.partition(())
        while any(report.phase != "finished" for report in simulation.reports().values()):
            assert simulation.now < 200, seed
            simulation.run_until(simulation.now + 1)
