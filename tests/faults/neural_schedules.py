"""Seeded schedules of faults for a network's training, the adoption of its body and its stages."""

from collections import Counter
from functools import partial
from random import Random

from peer.sim.simulator import Faults, Simulation
from tests.networks import blobs, disjoint_sites, neural_plan


def run_neural_schedule(seed, **options):
    """Returns the outcome, and what happened in which phase.

    A fault strikes when some agent first reaches a stage that was drawn: 0 is the adoption of the
    body, and -1 the middle of training.
    """
    chance, happened = Random(seed), Counter()
    sizes = [chance.randint(100, 250) for _ in range(chance.randint(3, 4))]
    sizes.insert(chance.randrange(len(sizes)), 0) if chance.random() < 0.3 else None
    options = {"graph": chance.choice(["ring", "line", "star"]), "seed": seed, **options}
    plan = neural_plan(disjoint_sites(sizes), blobs(500, seed=99), timeout=300, **options)
    faults = Faults(chance.uniform(0, 0.2), chance.uniform(0, 0.2), 10 ** chance.uniform(-3, -1))
    run, names = Simulation(plan, faults), list(plan.sites)
    due = sorted(chance.choices(range(-1, 10), [4, 4, *[1] * 9], k=chance.randint(2, 4)))
    ends_at = 0.0

    def strike(stage):
        nonlocal ends_at
        kind = chance.choice(["crash", "wipe", "partition"]) if run.agents else "partition"
        happened[kind, "training" if stage < 0 else "stages"] += 1
        ends_at = max(ends_at, until := run.now + 10 ** chance.uniform(-2, 1.3))
        if kind == "partition":
            run.partition(chance.sample(names, chance.randrange(1, len(names))))
            run.at(until, partial(run.partition, ()))
        else:
            run.crash(name := chance.choice(sorted(run.agents)), wipe=kind == "wipe")
            run.at(until, partial(run.start, name))

    def watch(agent):
        fitting, status = agent.learner.rule._models.fitting, agent.learner.status
        stage = fitting.stages.stage.number if fitting else -1 - (status.quality["progress"] < 0.5)
        if due and stage >= due[0]:
            run.at(run.now, partial(strike, due.pop(0)))

    run.on_step = watch
    outcome = run.run()
    while run.now <= ends_at:
        run.run_until(ends_at + 1e-3)
        outcome = run.run()
    return outcome, happened
