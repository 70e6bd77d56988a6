"""A standing network on real sockets. Each site has a folder with only its own key and table."""

import asyncio
import shutil
from contextlib import AsyncExitStack

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

import peer
from peer.provision.folder import create
from peer.runtime.ports import free_addresses
from peer.study.settings import parse
from tests.faults.cluster import until
from tests.ports import on_free_ports
from tests.problems import assert_relatively_close

LINE = {"formula": "cost ~ age + sex", "model": "linear", "site_effects": "none"}


def patients(seed, count=150):
    draw = np.random.default_rng(seed)
    age, sex = draw.normal(60, 10, count).round(1), draw.choice(["f", "m"], count)
    risk = 1 / (1 + np.exp(-(age - 60) / 10))
    return pd.DataFrame(
        {
            "age": age,
            "sex": sex,
            "cost": (20 * age + draw.normal(0, 50, count)).round(2),
            "died": (draw.random(count) < risk).astype(int),
            "visits": draw.poisson(np.exp((age - 60) / 40) * 1.5),
            "days": draw.exponential(100 / np.exp((age - 60) / 20)).round(3) + 1,
        }
    )


def assert_pooled(result, tables, formula=LINE["formula"]):
    expected = smf.ols(formula, pd.concat(tables, ignore_index=True)).fit().params
    names = {"Intercept": "intercept", "sex[T.m]": "sex=m"}
    found = [result.estimates[names.get(name, name)].mean for name in expected.index]
    assert_relatively_close(np.array(found), expected.to_numpy())


class Caller:
    """`peer.connect`, for a test whose agents share its event loop."""

    def __init__(self, folder):
        self._folder = folder

    def __getattr__(self, method):
        def call(*arguments, **options):
            return getattr(peer.connect(self._folder), method)(*arguments, **options)

        return lambda *arguments, **options: asyncio.to_thread(call, *arguments, **options)


class Sites:
    """`silent` members do not listen. The operator's folder is `hq`, and holds no site's key."""

    def __init__(self, folder, names="abcd", silent=(), **keys):
        self.folder, self.live, self._exits, free = folder, {}, {}, free_addresses()
        self.tables = {name: patients(number) for number, name in enumerate(names)}
        places = {name: "" if name in silent else next(free) for name in names}
        create(parse(keys), folder / "authority", places)
        path = folder / "authority" / "network.toml"
        on_free_ports(path)
        for name in (*names, "hq"):
            (credentials := folder / name / "credentials").mkdir(parents=True)
            shutil.copy(path, folder / name)
            for pattern in ("authority.crt", "operator.*" if name == "hq" else f"agent-{name}.*"):
                for file in (path.parent / "credentials").glob(pattern):
                    shutil.copy(file, credentials)
        self.operator = Caller(folder / "hq")

    def __getitem__(self, name):
        return self.live[name].agent

    def officer(self, name):
        return Caller(self.folder / name)

    async def start(self, names=None, **options):
        for name in names or self.tables:
            self.tables[name].to_csv(path := self.folder / name / "rows.csv", index=False)
            own = {"approve": "all", "data_sets": {"patients": path}} | options
            self._exits[name] = exits = AsyncExitStack()
            serving = peer.serve(self.folder / name, name, **own)
            self.live[name] = await exits.enter_async_context(serving)

    async def stop(self, names=None):
        names = list(names or self.live)
        for name in names:
            del self.live[name]
        await asyncio.gather(*(self._exits.pop(name).aclose() for name in names))

    async def ask(self, name, **options):
        await self.operator.submit(name, **options)
        return await self.operator.result(name, timeout=120)

    async def heard_of(self, study, names=None):
        agents = [self[name] for name in names or self.live]
        await until(lambda: all(each.host.register.find(study) for each in agents))

    async def entries(self, name):
        entries, problem = await self.officer(name).audit(self.folder / name / "state" / name)
        assert problem is None
        return entries
