"""Seeded schedules of faults for the simulator, each judged against a fit of the pooled rows."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from random import Random

import numpy as np
import statsmodels.api as sm
from scipy.special import expit

from peer.data.rows import Labels, Rows, concatenate
from peer.sim.simulator import Faults, Simulation
from tests.faults.watching import watching_masks
from tests.problems import GRAPHS, moments_of, plan_for

# Relative error for least squares. For logistic regression, errors in posterior sds: a site is
# expanded again only when the posterior has moved by 0.01 sd.
TOLERANCES = {"linear": 1e-8, "logistic": 0.01}
_MOST_STRIDES = 2000


@dataclass(frozen=True)
class Verdict:
    complete: bool
    error: float
    counted_once: bool
    happened: Counter
    refusal: str = ""  # why the guard stopped the stages


def draw_rows(random, model, count, centre):
    features = random.normal(centre, 1, (count, 2))
    signal = 0.3 + features @ [0.8, -0.5]
    if model == "linear":
        return np.column_stack([features, signal + random.normal(size=count)])
    return np.column_stack([features, random.random(count) < expit(signal)])


def _rows(block, like):
    target = block[:, 2]
    if isinstance(like.target, Labels):
        target = Labels(target.astype(np.int32), ("0", "1"))
    return Rows({"x0": block[:, 0], "x1": block[:, 1]}, target)


class _Schedule:
    """Faults come at times drawn on a log scale, so most strike while records are in flight."""

    def __init__(self, seed, model, streams, options):
        self.chance, self.random = Random(seed), np.random.default_rng(seed)
        self.model, self.happened = model, Counter()
        chance, least = self.chance, 4 if model == "linear" else 25
        self.blocks = {
            f"s{number}": [
                draw_rows(self.random, model, chance.randint(least, 40), chance.gauss(0, 1))
            ]
            for number in range(chance.randint(3, 7))
        }
        tables = {
            name: dict(zip(("x0", "x1", "y"), first.T, strict=True))
            for name, (first,) in self.blocks.items()
        }
        graph = chance.choice(GRAPHS if len(tables) > 4 else ["ring", "line", "star"])
        options = {"graph": graph, "lockstep": chance.random() < 0.15, "timeout": 100, **options}
        self.plan = plan_for(tables, model=model, seed=seed, site_effects="none", **options)
        self.first = dict(self.plan.sites)
        self.stored = dict.fromkeys(tables, 1)  # how many of its blocks a site has on disk
        faults = Faults(chance.uniform(0, 0.3), chance.uniform(0, 0.3), 10 ** chance.uniform(-3, 0))
        if options["lockstep"] and self.plan.study.masked:
            # Such agents never rest, so fast links would spend the schedule on idle rounds.
            faults = replace(faults, delay_seconds=max(faults.delay_seconds, 0.1))
        self.stride = 0.01 + faults.delay_seconds
        self.simulation, self.ends_at = Simulation(self.plan, faults), 0.0
        for _ in range(chance.randint(1, 6)):
            self._at(self._moment(), chance.choice([self._crash, self._wipe, self._partition]))
        for _ in range(chance.randint(3, 10) * streams):
            self._at(self._moment(), self._new_rows)

    def _moment(self):
        return self.simulation.now + 10 ** self.chance.uniform(-3, 1.2)

    def _at(self, moment, action):
        self.ends_at = max(self.ends_at, moment)
        self.simulation.at(moment, action)

    def _crash(self, wipe=False):
        if not self.simulation.agents:
            return
        name = self.chance.choice(sorted(self.simulation.agents))
        self.happened["wipes" if wipe else "crashes"] += 1
        self.simulation.crash(name, wipe)
        if wipe:
            self.stored[name] = 1
        self._at(self._moment(), partial(self._restart, name))

    def _wipe(self):
        self._crash(wipe=True)

    def _restart(self, name):
        site = self.first[name]
        later = [_rows(block, site.rows) for block in self.blocks[name][1 : self.stored[name]]]
        self.plan.sites[name] = replace(site, rows=concatenate([site.rows, *later]))
        self.simulation.start(name)
        self._at(self._moment(), partial(self._send, name))

    def _partition(self):
        self.happened["partitions"] += 1
        names = list(self.blocks)
        self.simulation.partition(self.chance.sample(names, self.chance.randrange(1, len(names))))
        self._at(self._moment(), partial(self.simulation.partition, ()))

    def _new_rows(self):
        self.happened["batches"] += 1
        name = self.chance.choice(list(self.blocks))
        self.blocks[name].append(draw_rows(self.random, self.model, self.chance.randint(1, 12), 0))
        self._send(name)

    def _send(self, name):
        """The site sends, one at a time, the batches that its agent has not got or has lost."""
        if name in self.simulation.agents and self.stored[name] < len(self.blocks[name]):
            block = self.blocks[name][self.stored[name]]
            self.stored[name] += 1
            self.simulation.instruct(name, _rows(block, self.first[name].rows))
            self._at(self._moment(), partial(self._send, name))

    def play(self):
        while self.simulation.now < self.ends_at:
            self.simulation.run_until(self.ends_at)
        # `run` reads every report after every few messages, which costs more than slow links do.
        for _ in range(_MOST_STRIDES):
            if not any(each.learner.status.missing for each in self.simulation.agents.values()):
                break
            self.simulation.run_until(self.simulation.now + self.stride)
        return self.simulation.run()


def error_of(model, agent, expected):
    if agent.posterior is None:  # as under masks, while a loss of rows holds up the totals
        return np.inf
    mean, covariance = moments_of(agent)
    spread = np.linalg.norm(covariance - expected.cov_params())
    spread /= np.linalg.norm(expected.cov_params())
    if model == "linear":
        return max(np.linalg.norm(mean - expected.params) / np.linalg.norm(expected.params), spread)
    return max(np.abs((mean - expected.params) / expected.bse).max(), spread)


def run_schedule(seed, model="linear", streams=False, **options):
    schedule = _Schedule(seed, model, streams, options)
    with watching_masks():
        outcome = schedule.play()
    if len(outcome.problems) == 1 and "--min-rows 1" in (refusal := outcome.problems[0]):
        assert all(each.report.problems for each in outcome.agents.values())
        return Verdict(False, 0.0, False, schedule.happened, refusal)
    rows = np.concatenate([block for blocks in schedule.blocks.values() for block in blocks])
    matrix = sm.add_constant(rows[:, :2])
    fitter = sm.OLS if model == "linear" else partial(sm.GLM, family=sm.families.Binomial())
    expected = fitter(rows[:, 2], matrix).fit()
    agents = outcome.agents.values()
    return Verdict(
        outcome.complete,
        max(error_of(model, agent, expected) for agent in agents),
        sum(agent.report.rows for agent in agents) == len(rows),
        schedule.happened,
    )
