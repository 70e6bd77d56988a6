import gc
import os
import random

# Before numpy loads: the tests run many agents side by side on few cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from functools import cache
from importlib import import_module
from itertools import cycle
from pathlib import Path

import duckdb
import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    # Shrinking a failed network takes many minutes.
    phases=[Phase.explicit, Phase.generate],
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Otherwise every full collection walks torch, pandas and all the tests again.
    gc.freeze()
    gc.set_threshold(50_000)  # as the command does


@pytest.fixture(scope="session", autouse=True)
def one_database():
    """Opening DuckDB takes longer than reading a small table, and the tests read thousands.

    The product opens it for each table, to give the memory back. Tests on processes cover that.
    """
    connect = duckdb.connect

    @cache
    def database(settings):
        # Files are read by descriptor, so one path stands for many.
        return connect(config={**dict(settings), "enable_external_file_cache": False})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(duckdb, "connect", lambda config: database((*config.items(),)).cursor())
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """A study waits for it hundreds of times, and only a power cut could tell the difference."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def own_ports():
    """A port is free while its agent is down, so no test, worker or `run` may draw it again."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    own = range(10_000 + worker, 20_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
    shuffled = cycle(random.sample(own, len(own)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("peer.runtime.ports._shuffled", lambda: shuffled)
        yield


@pytest.fixture(scope="session")
def data_dir():
    if "BAYGO_DATA_DIR" not in os.environ:
        pytest.skip("BAYGO_DATA_DIR does not name a folder with the public data sets")
    return Path(os.environ["BAYGO_DATA_DIR"])


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs a subcommand in this process, in an empty folder. A BaygoError is raised as it is."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        module = import_module(f"peer.cli.{name.replace('-', '_')}")
        done = CliRunner().invoke(module.command, list(map(str, arguments)), catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done

    return run
