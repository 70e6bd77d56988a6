"""A site and one curious member, as separate agents' rules, and all that the member ever held."""

import json
from threading import Event

import numpy as np
import pandas as pd

from peer.algorithms.rule import Appended, Reload, Round
from peer.data.sources import read_own_rows
from peer.models.design import Layout
from peer.models.generalised.records import parse_header
from peer.models.moments import Moments
from peer.provision.folder import settle
from peer.study.floor import Floor
from peer.study.plan import plan_agent
from peer.study.settings import parse
from peer.totals.ledger import Ledger
from peer.totals.records import total_of

OFF, DEFAULT = Floor(1), Floor()


def patients(count, seed=0, smokers=0.4):
    random = np.random.default_rng(seed)
    age, dose = random.normal(60, 10, count), random.gamma(4, 1, count)
    smoker = (random.random(count) < smokers).astype(float)
    y = 0.05 * age + dose + smoker + random.normal(size=count)
    return pd.DataFrame({"age": age, "dose": dose, "smoker": smoker, "y": y})


class Pair:
    """`held` lists the site's records, as they were read from the member's checkpoints."""

    def __init__(self, table, other, floor=DEFAULT, folder=None, **options):
        keys = {"target": "y", "agents": ["site", "member"], "model": "linear", **options}
        self._settings, self._floor, self._folder = settle(parse(keys))[0], floor, folder
        self.held, self.site, self._said = [], None, {}
        self.member = self._rule(plan_agent(self._settings, "member", other, floor=OFF), "member")
        self.start(table)

    def _rule(self, plan, name):
        self.plan, self._rosters = plan, plan.network.rosters()
        return plan.study.algorithm.rule(plan.study, plan.sites[name], self._rosters[name])

    def start(self, table, batches=(), replacing=False):
        """Starts the site's agent, from its checkpoint if it has one."""
        if self.site and self._folder:
            (self._folder / "checkpoint-1").touch()
        plan = plan_agent(self._settings, "site", table, state=self._folder, floor=self._floor)
        old, self.site = self.site, self._rule(plan, "site")
        if old:
            self.site.restore(old.state())
        rows = [Appended(plan.sites["site"].rows), *map(self.rows, batches)]
        self.site.instruct(Reload(rows, b"key", replacing=Event() if replacing else None))
        self.exchange()

    def add(self, table):
        self.site.instruct(self.rows(table))
        self.exchange()

    def rows(self, table):
        return read_own_rows(table, self.plan.study.schema.columns, "site")[0]

    def exchange(self):
        rules, said = {"site": self.site, "member": self.member}, self._said
        for number in range(1, 200):
            busy = False
            for name, other in (("site", "member"), ("member", "site")):
                rule, now, heard = rules[name], Round(number, (other,)), {}
                rule.adapt(now)
                if publication := rule.publish():
                    said[name], busy = publication, True
                if (theirs := said.get(other)) and rule.appraise(other, theirs.summary):
                    answer = theirs.payload(name, rule.request(other, theirs.summary))
                    heard[other] = rule.read(other, answer)
                rule.combine(now, heard)
                busy |= bool(heard) or rule.has_work(now)
            self._read_checkpoint()
            if not busy:
                return
        raise AssertionError("the two never came to rest")

    def _read_checkpoint(self):
        ledger = Ledger(self._rosters["member"], lambda header, values: None)
        ledger.restore(self.member.state())
        for header, values in ledger.groups(with_own=False).items():
            if not self.held or not np.array_equal(self.held[-1][1], values):
                self.held.append((header, values))


def products(record):
    """The sums of products of "1", the terms and a numeric target "y"."""
    header, values = record
    features = json.loads(header)
    is_linear = isinstance(features[0][0], str)
    layout = Layout.from_json(features) if is_linear else parse_header(header).layout
    matrix = Moments.read(layout, total_of(values)).products.matrix
    names = ["1", *layout.terms, "y"]
    return pd.DataFrame(matrix.high + matrix.low, names, names)


def expansion(record):
    """The precision and the shift of a logistic record, over "1" and the terms."""
    found = parse_header(record[0]).expansion(total_of(record[1]))
    return found.precision.high, found.shift.high
