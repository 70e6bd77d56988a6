"""BayGO, Flower and p2pfl on the same rows: how each is started, and how its models are scored."""

import json
import os
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.competitors.environments import python_of
from benchmarks.neural_meter import watch
from peer.data.mnist import mnist_folder
from peer.models.scoring import reaches
from peer.runtime.ports import free_addresses
from peer.study.plan import plan_network
from peer.study.results import load_posterior
from peer.study.settings import parse

SITES, ACCURACY = 6, 0.97
NODES = Path(__file__).resolve().parent / "competitors"
_PATIENCE_SECONDS = 120
_OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "HF_HUB_OFFLINE": "1",
}


@dataclass(frozen=True)
class Work:
    split: str
    seed: int
    hidden: int = 1024

    def options(self):
        shared = {"model": "mlp", "agents": SITES, "graph": "complete", "split": self.split}
        return shared | {"seed": self.seed, "hidden": self.hidden}

    @cache  # noqa: B019
    def plan(self):
        return plan_network(parse({"data": str(mnist_folder()), **self.options()}))


@contextmanager
def scratch():
    """In memory if it can be, so that keeping every round's model costs no system much."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as name:
        yield Path(name)


def history(folder):
    """For each site, the files of the models that it has held, in order."""
    folders = (folder / "history" / f"a{number + 1}" for number in range(SITES))
    return [sorted(each.glob("[0-9]*")) for each in folders]


def _holds(folder, models):
    return lambda: all(len(paths) >= models for paths in history(folder))


class Baygo:
    name = "BayGO"

    def command(self, work, **options):
        flags = [
            f"--{name.replace('_', '-')}={value}"
            for name, value in (work.options() | options).items()
        ]
        baygo = Path(sys.executable).with_name("baygo")
        return [baygo, "run", mnist_folder().resolve(), "--json", *flags]

    def run(self, work, folder, rounds):
        command = self.command(work, history=folder / "history")
        # A launcher that is killed cannot remove its own temporary folder.
        return watch([command], folder, _holds(folder, rounds), {"TMPDIR": str(folder)})

    def finish(self, work, folder, **options):
        """A run to its own end: what the kernel counted, and what it printed."""
        trace = watch([self.command(work, **options)], folder, lambda: False)
        lines = (folder / "log").read_text().splitlines()
        return trace, json.loads(next(line for line in lines if line.startswith("{")))

    def passes(self, work, path):
        return reaches(load_posterior(path).posterior, work.plan().test, ACCURACY) is not None


@dataclass(frozen=True)
class Competitor:
    """`passes_a_round` is the share of its rows that a site trains on in a round."""

    name: str
    rate: float
    passes_a_round: float
    bare: bool = True  # calls Adam's kernel itself, and so starts sooner
    batch: int = 128
    # Pixels are divided by their root mean square, as BayGO does.
    scale: float = 85.3

    def run(self, work, folder, rounds):
        for number, site in enumerate(work.plan().sites.values()):
            np.save(folder / f"images-{number}.npy", site.rows.features["image"])
            np.save(folder / f"labels-{number}.npy", _digits(site.rows))
        ports = [int(each.rpartition(":")[2]) for each in islice(free_addresses(), SITES)]
        job = {"sites": SITES, "seed": work.seed, "hidden": work.hidden, "ports": ports}
        job |= {"rate": self.rate, "passes": self.passes_a_round}
        job |= {"batch": self.batch, "scale": self.scale, "bare": self.bare}
        (folder / "job.json").write_text(json.dumps(job))
        (folder / "logs").mkdir()
        name = self.name.lower()
        roles = [*(["server"] if name == "flower" else []), *map(str, range(SITES))]
        commands = [[python_of(name), NODES / f"{name}_node.py", folder, role] for role in roles]
        # The first model that a site holds is the untrained one.
        environment = _OFFLINE | {"FLWR_HOME": str(folder)}
        return watch(commands, folder, _holds(folder, rounds + 1), environment, _PATIENCE_SECONDS)

    def passes(self, work, path):
        with np.load(path) as held:
            return self._accuracy(work, tuple(held[name].tobytes() for name in held)) >= ACCURACY

    def _accuracy(self, work, weights, known={}):  # noqa: B006
        """All sites hold the same average, so it is scored once."""
        if (key := hash(weights)) not in known:
            test = work.plan().test
            first, first_bias, second, second_bias = (np.frombuffer(w, np.float32) for w in weights)
            pixels = test.features["image"].reshape(len(test), -1) / np.float32(self.scale)
            hidden = np.maximum(pixels @ first.reshape(work.hidden, -1).T + first_bias, 0)
            guesses = (hidden @ second.reshape(10, -1).T + second_bias).argmax(1)
            known[key] = np.mean(guesses == _digits(test))
        return known[key]


def _digits(rows):
    return rows.target.positions([str(digit) for digit in range(10)]).astype(np.int64)
