"""Seeded faults of batches, files and stored state, with the real intake on a real disk.

The network is simulated. Each episode brings rows, lets them reach every agent, destroys some
state and brings more rows, amid crashes and partitions. It is judged before and after mending.
"""

import os
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import numpy as np
import statsmodels.api as sm

from peer.data.rows import Rows
from peer.errors import BaygoError
from peer.runtime.intake import Intake
from peer.sim.simulator import Faults, Simulation
from tests.faults.schedules import Verdict, draw_rows, error_of
from tests.faults.watching import watching_masks
from tests.problems import plan_for, with_data

HEADER = "x0,x1,y\n"
# Whether each strikes the row store and the checkpoints, and whether a backup takes their place.
LOSSES = {
    "lost stores": (True, False, False),
    "lost checkpoints": (False, True, False),
    "wipes": (True, True, False),
    "older stores": (True, False, True),
    "older checkpoints": (False, True, True),
    "restored backups": (True, True, True),
}


def rows_of(block):
    return Rows({"x0": block[:, 0], "x1": block[:, 1]}, block[:, 2])


@dataclass
class Site:
    """What its operator knows. Lists hold blocks of rows."""

    folder: Path
    follows: bool
    in_file: list
    rotated: list = field(default_factory=list)
    batches: dict = field(default_factory=dict)
    store_is_new: bool = False
    was_replaced: bool = False

    @property
    def log(self):
        return self.folder / "log.csv"

    @property
    def state(self):
        return self.folder / "state"

    def rows(self):
        return np.concatenate([*self.in_file, *self.rotated, *self.batches.values()])

    def write(self, block):
        with self.log.open("a") as file:
            file.writelines(",".join(map(repr, row)) + "\n" for row in block.tolist())


class Cluster(Simulation):
    """Each agent has an intake, as in the runtime."""

    def __init__(self, plan, faults, sites):
        self.sites, self.intakes = sites, {}
        super().__init__(plan, faults)

    def _load(self, agent):
        super()._load(agent)
        self._open_intake(agent, self.sites[agent.id])

    def _open_intake(self, agent, site):
        def instruct(instruction):
            agent.learner.rule.instruct(instruction)
            self.at(self.now, wake)

        def wake():
            if self.agents.get(agent.id) is agent:
                self.instruct(agent.id, own.rows[:0])

        settings, study = self.plan.spelt_out(), self.plan.study
        own = replace(self.plan.sites[agent.id], rows=rows_of(np.concatenate(site.in_file)))
        if site.follows:
            settings = with_data(settings, agent.id, site.log) | {"follow": True}
        if site.store_is_new and site.rotated:
            site.batches[f"rotated {len(site.batches)}"] = np.concatenate(site.rotated)
            site.rotated = []
        site.store_is_new = False
        intake = Intake(
            settings, study, own, site.state, instruct, lambda: False, agent.id.encode()
        )
        self.intakes[agent.id] = intake
        intake.start()

    def problems(self):
        reports = self.reports()
        for name, report in reports.items():
            self.intakes[name].describe(report)
        return {name: report.problems for name, report in reports.items() if report.problems}

    def back_up(self, name):
        store = self.sites[name].state / "rows.sqlite"
        return store.read_bytes() if store.exists() else None, dict(self._checkpoints[name])

    def damage(self, name, store, checkpoints, backup):
        site = self.sites[name]
        if store:
            (site.state / "rows.sqlite").unlink(missing_ok=True)
            site.store_is_new = backup[0] is None
            if backup[0]:
                (site.state / "rows.sqlite").write_bytes(backup[0])
        if checkpoints:
            self._checkpoints[name] = dict(backup[1] or {})


class _Schedule:
    def __init__(self, seed, folder, options):
        self.chance, self.random = Random(seed), np.random.default_rng(seed)
        self.happened, chance = Counter(), self.chance
        self.sites = {
            f"s{number}": Site(folder / f"s{number}", chance.random() < 0.5, [self._block(4)])
            for number in range(chance.randint(3, 5))
        }
        for site in self.sites.values():
            site.state.mkdir(parents=True)
            site.log.write_text(HEADER)
            site.write(site.in_file[0])
        tables = {
            name: dict(zip(("x0", "x1", "y"), site.in_file[0].T, strict=True))
            for name, site in self.sites.items()
        }
        graph = chance.choice(["ring", "line", "star"])
        plan = plan_for(
            tables,
            model="linear",
            seed=seed,
            graph=graph,
            timeout=100,
            site_effects="none",
            **options,
        )
        faults = Faults(chance.uniform(0, 0.3), chance.uniform(0, 0.3), 10 ** chance.uniform(-3, 0))
        self.cluster = Cluster(plan, faults, self.sites)

    def _block(self, least=1):
        return draw_rows(self.random, "linear", self.chance.randint(least, 20), 0)

    def _start(self, name):
        if name not in self.cluster.agents:
            self.cluster.start(name)

    def _stop(self, name):
        if name in self.cluster.agents:
            self.happened["crashes"] += 1
            self.cluster.crash(name)

    def _poll(self, name):
        if name in self.cluster.agents:
            self.cluster.intakes[name].poll()

    def _append(self, name):
        site, block = self.sites[name], self._block()
        site.in_file.append(block)
        site.write(block)
        if not site.follows:
            self._stop(name)

    def _rotate(self, name):
        if not (site := self.sites[name]).follows:
            return
        old = site.folder / f"log.csv.{len(list(site.folder.iterdir()))}"
        how = self.chance.choice(["renames", "truncations"])
        self.happened[how] += 1
        if how == "renames":
            site.log.rename(old)
        else:
            shutil.copy(site.log, old)
            os.truncate(site.log, 0)
        site.rotated, site.in_file = site.rotated + site.in_file, []
        site.log.write_text(HEADER)
        self._append(name)

    def _send(self, name):
        self._start(name)
        site, intake, block = self.sites[name], self.cluster.intakes[name], self._block()
        batch = f"batch {len(site.batches)}"
        if self.chance.random() < 0.3:
            self.happened["refused batches"] += 1
            with intake.upload() as upload, suppress(BaygoError):
                upload.add(rows_of(block), {})
                upload.add(rows_of(np.full((1, 3), 1e50)), {})
                intake.add_upload(batch, upload)
        self.happened["batches"] += 1
        for _ in range(self.chance.randint(1, 2)):
            intake.add(batch, rows_of(block), {})
        site.batches[batch] = block

    def _partition(self, name):
        self.happened["partitions"] += 1
        self.cluster.partition([name, *self.chance.sample(list(self.sites), 1)])

    def _stir(self, favourites):
        actions = [self._append, self._rotate, self._send, self._send, self._poll]
        actions += [self._start, self._stop, self._partition]
        for _ in range(self.chance.randint(2, 8)):
            self.chance.choice(actions)(self.chance.choice([*favourites * 4, *self.sites]))
            self.cluster.run_until(self.cluster.now + 10 ** self.chance.uniform(-3, 0.5))

    def _settle(self):
        """The verdict once all are up, linked and at rest."""
        self.cluster.partition(())
        for name in self.sites:
            self._start(name)
            self._poll(name)
        for _ in range(2):
            self.cluster.run_until(self.cluster.now + 3)
            outcome = self.cluster.run()
        for name in self.sites:
            self._poll(name)
        rows = np.concatenate([site.rows() for site in self.sites.values()])
        expected = sm.OLS(rows[:, 2], sm.add_constant(rows[:, :2])).fit()
        return Verdict(
            outcome.complete and not self.cluster.problems(),
            max(error_of("linear", agent, expected) for agent in outcome.agents.values()),
            all(outcome.agents[n].report.rows == len(s.rows()) for n, s in self.sites.items()),
            self.happened,
        )

    def _mend(self, name):
        site, intake = self.sites[name], self.cluster.intakes[name]
        if site.was_replaced or self.chance.random() < 0.2:
            self.happened["replacements"] += 1
            site.was_replaced = True
            with intake.upload() as upload:
                upload.add(rows_of(site.rows()), {})
                intake.replace(upload)
            return
        for batch in self.chance.sample(list(site.batches), len(site.batches)):
            intake.add(batch, rows_of(site.batches[batch]), {})
        # A rotated file may also hold rows that the record never had, and then fits no seal.
        if any(batch.startswith("rotated") for batch in site.batches):
            self._settle()
            if name in self.cluster.problems():
                self.happened["replacements"] += 1
                intake.replace(None)

    def episode(self):
        """Yields the verdicts that must be right."""
        victims = self.chance.sample(list(self.sites), self.chance.randint(1, 2))
        self._stir(victims)
        backups = {name: self.cluster.back_up(name) for name in victims}
        self._stir(victims)
        yield self._settle()
        for name in victims:
            self._stop(name)
            self.happened[loss := self.chance.choice(list(LOSSES))] += 1
            store, checkpoints, restored = LOSSES[loss]
            self.cluster.damage(
                name, store, checkpoints, backups[name] if restored else (None, None)
            )
        self._stir(victims)
        verdict, problems = self._settle(), self.cluster.problems()
        if problems:
            assert problems.keys() <= set(victims) and "replace-rows" in str(problems), problems
            self.happened["losses reported"] += len(problems)
            for name in problems:
                self._mend(name)
            verdict = self._settle()
        yield verdict


def run_stream_schedule(seed, **options):
    with TemporaryDirectory() as folder, watching_masks():
        schedule = _Schedule(seed, Path(folder), options)
        verdicts = [verdict for _ in range(2) for verdict in schedule.episode()]
    return Verdict(
        all(each.complete for each in verdicts),
        max(each.error for each in verdicts),
        all(each.counted_once for each in verdicts),
        schedule.happened,
    )
