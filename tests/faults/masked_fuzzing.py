"""Damages the messages of every masked stage, with the stage's key made to fit its state."""

from collections import Counter
from contextlib import suppress
from functools import cache
from random import Random

import numpy as np

from peer.algorithms.rule import Round
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.sim.simulator import Simulation
from peer.totals.provenance import signed_total
from peer.totals.stages import Stage
from peer.wire.parcels import decode_parcel, encode_parcel
from tests import regressions
from tests.faults.fuzzing import damaged_body
from tests.problems import plan_for


@cache
def _recorded(model):
    """The plan, and a checkpoint from each step of a relay and of a site with rows."""
    frame = regressions.table("poisson" if model == "linear" else "binary", 200, 0, strength=0.3)
    sites = {"s0": frame[:3], "s1": frame[3:100], "s2": frame[100:], "s3": frame[:0]}
    plan = plan_for(sites, model=model, privacy="masked", min_rows=3)
    simulation, states = Simulation(plan), []
    simulation.on_step = lambda agent: states.append(agent.learner.rule._masked.pack())
    assert simulation.run().complete
    return plan, states


def fuzz_masked(model, seed):
    """An agent hears one damaged payload, and works on. Only InvalidParcel may be raised."""
    (plan, states), chance, counts = _recorded(model), Random(seed), Counter()
    name, good = chance.choice(["s0", "s1", "s3"]), chance.choice(states)
    roster = plan.network.rosters()[name]
    rule, now = plan.study.algorithm.rule(plan.study, plan.sites[name], roster), Round(1, ())
    rule.combine(now, {"s2": rule.read("s2", good)})
    part = chance.choice(["stage.total.state", "stage.total.state", "result", "stage", ""])
    for _ in range(10):
        with suppress(InvalidParcel), np.errstate(all="ignore"):
            counts["messages"] += 1
            target = good.part(part) if part else good
            bad = decode_parcel(damaged_body(chance, encode_parcel(target)), 1 << 24)
            parcel = _with_part(good, part, bad) if part else bad
            if part == "stage.total.state":
                stage = Stage(good.facts["stage.epoch"], good.facts["stage.number"] + 1, bad)
                signed = signed_total(rule._masked._to_sign(stage), plan.network.rosters()["s2"])
                parcel |= (stage.heading() | signed.under("total")).under("stage")
            delivery = rule.read("s2", parcel)
            counts["accepted"] += 1
            break
    else:
        return counts
    with np.errstate(all="ignore"):
        rule.combine(now, {"s2": delivery})
        for _ in range(3):
            rule.adapt(now)
            rule.has_work(now), rule.status(), rule.publish(), rule.state()
    return counts


def _with_part(parcel, prefix, part):
    def others(entries):
        return {name: each for name, each in entries.items() if not name.startswith(f"{prefix}.")}

    return Parcel(others(parcel.facts), others(parcel.arrays)) | part.under(prefix)
