import gc
import os

# Before numpy loads: the tests run many agents side by side on few cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from importlib import import_module
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    # Shrinking a failed network takes many minutes.
    phases=[Phase.explicit, Phase.generate],
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Otherwise every full collection walks torch, pandas and all the tests again.
    gc.freeze()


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
