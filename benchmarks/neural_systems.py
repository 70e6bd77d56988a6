"""BayGO, Flower and a site alone on the same rows: how each is started, and how it is scored."""

import json
import os
import tempfile
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import tomli_w

from benchmarks.commands import BAYGO
from benchmarks.competitors.environments import python_of
from peer.data.mnist import mnist_folder
from peer.models.scoring import reaches
from peer.runtime.ports import free_addresses
from peer.study.plan import plan_network
from peer.study.results import load_posterior
from peer.study.settings import parse

SITES, ACCURACY = 6, 0.97
HERE = Path(__file__).resolve().parent
NODES = HERE / "competitors"
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


@dataclass(frozen=True)
class Work:
    split: str
    seed: int
    hidden: int = 1024
    is_slow: bool = False  # every site is behind a slow link

    def options(self):
        shared = {"model": "mlp", "agents": SITES, "graph": "complete", "split": self.split}
        return shared | {"seed": self.seed, "hidden": self.hidden}

    def plan(self):
        return _plan(self.split, self.seed)

    def write_rows(self, folder):
        sites = [site.rows for site in self.plan().sites.values()]
        for name, rows in (*enumerate(sites), ("test", self.plan().test)):
            np.save(folder / f"images-{name}.npy", rows.features["image"])
            np.save(folder / f"labels-{name}.npy", _digits(rows))

    def routes(self, count):
        """For each server, the address that is dialled and the one that it listens on."""
        free = free_addresses()
        listening = [next(free) for _ in range(count)]
        return {next(free) if self.is_slow else address: address for address in listening}

    def relay(self, routes, *flags):
        pairs = [f"{dialled}={listening}" for dialled, listening in routes.items()]
        return [[BAYGO[0], HERE / "slow_links.py", *pairs, *flags]] if self.is_slow else []


@cache
def _plan(split, seed):
    return plan_network(parse({"data": str(mnist_folder()), **Work(split, seed).options()}))


@contextmanager
def scratch():
    """In memory if it can be, so that keeping every round's model costs no system much."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as name:
        yield Path(name)


def history(folder, site):
    """The files of the models that the site has held, in order."""
    return sorted(folder.glob(f"history/a{site + 1}/[0-9]*"))


class Baygo:
    scored, suffix = range(SITES), "safetensors"

    def commands(self, work, folder, **options):
        routes = work.routes(SITES)
        members = {
            name: {"address": dialled, "listen": listening}
            for name, (dialled, listening) in zip(work.plan().sites, routes.items(), strict=True)
        }
        keys = work.options() | {"data": str(mnist_folder().resolve()), "members": members}
        (file := folder / "race.toml").write_text(tomli_w.dumps(keys))
        options["history"] = folder / "history"
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        return [*work.relay(routes), [*BAYGO, "run", file, "--json", *flags]]

    def is_ready(self, folder):
        """An agent makes its state folder just before it dials, and none trains until all have."""
        return len(list(folder.glob("baygo-*/state/*"))) == SITES

    def reaches(self, work, path):
        return reaches(load_posterior(path).posterior, work.plan().test, ACCURACY) is not None

    def held_by_all(self, folder, firsts):
        return firsts


@dataclass(frozen=True)
class Flower:
    """`passes` is the share of its rows that a site trains on in a round."""

    strategy: str = "FedAvg"
    server: dict = field(default_factory=dict)  # the strategy's arguments
    optimiser: str = "adam"
    rate: float = 0.002
    decay: float = 8  # the passes after which the step size has halved
    passes: float = 1
    batch: int = 128
    proximal: float = 0
    bits: int = 0  # of a compressed update

    scored, suffix = (0,), "npy"

    def job(self, work, **more):
        shape = {"hidden": work.hidden, "size": 795 * work.hidden + 10, "sites": SITES}
        return json.dumps(asdict(self) | shape | {"seed": work.seed} | more)

    def commands(self, work, folder):
        work.write_rows(folder)
        ((address, listen),) = (routes := work.routes(1)).items()
        (folder / "job.json").write_text(self.job(work, address=address, listen=listen))
        node = [python_of("flower"), NODES / "flower_node.py", folder]
        roles = "server", *map(str, range(SITES))
        return [*work.relay(routes, "--fast-servers"), *([*node, role] for role in roles)]

    def is_ready(self, folder):
        """A client keeps the untrained model when its first round begins."""
        return any(folder.glob("history/*/[0-9]*"))

    def reaches(self, work, path):
        return accuracy(work, path, give_up=True) >= ACCURACY

    def held_by_all(self, folder, firsts):
        return [folder / f"history/a{site + 1}" / firsts[0].name for site in range(SITES)]


def adaptive(strategy, eta, rate=0.1, **more):
    """A server's adaptive step on the clients' plain SGD (Reddi et al., 2020)."""
    return Flower(strategy, {"eta": eta, "beta_1": 0.7, "tau": 1e-4}, "sgd", rate, **more)


# From benchmarks/neural_search.py.
BEST_FLOWER = adaptive("FedAdam", 0.02, passes=0.125)


def accuracy(work, path, give_up=False):
    """Of a plain loop's model. With `give_up` it stops once the model cannot reach ACCURACY."""
    test, hidden, wrong = work.plan().test, work.hidden, 0
    first, bias, second, last = np.split(np.load(path), np.cumsum([784, 1, 10]) * hidden)
    for start in range(0, len(test), 500):
        rows = test[start : start + 500]
        pixels = rows.features["image"].reshape(len(rows), -1) / np.float32(85.3)
        features = np.maximum(pixels @ first.reshape(hidden, -1).T + bias, 0)
        wrong += np.sum((features @ second.reshape(10, -1).T + last).argmax(1) != _digits(rows))
        if give_up and (len(test) - wrong) / len(test) < ACCURACY:
            break
    return (len(test) - wrong) / len(test)


def _digits(rows):
    return rows.target.positions([str(digit) for digit in range(10)]).astype(np.int64)
