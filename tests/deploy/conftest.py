import shutil
import subprocess

import pytest
from click.testing import CliRunner

from peer.cli.deploy import command
from peer.provision.folder import create
from peer.study.settings import parse
from tests.problems import pooled, regression_sites


@pytest.fixture
def tool():
    """Runs a checker, or skips the test where it is not installed."""

    def run(name, *arguments, **more):
        if not shutil.which(name):
            pytest.skip(f"{name} is not installed")
        done = subprocess.run([name, *map(str, arguments)], capture_output=True, text=True, **more)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture
def table(tmp_path):
    rows = pooled(regression_sites([30, 30, 30]))
    rows.to_csv(tmp_path / "table.csv", index=False)
    return rows


@pytest.fixture
def init(tmp_path):
    def make(addresses=None, **options):
        create(parse(options), tmp_path / "network", addresses or {})
        return tmp_path / "network/network.toml"

    return make


@pytest.fixture
def deploy(tmp_path):
    """Returns the folder written, and leaves what was printed in `deploy.said`."""

    def run(kind, path, *more):
        arguments = [kind, str(path), "--out", str(tmp_path / kind), *more]
        result = CliRunner().invoke(command, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        run.said = result.output
        return tmp_path / kind

    return run


@pytest.fixture
def awkward_ids():
    """Each means something to YAML, a shell, Compose, systemd or a resolver."""
    return ["y", "7", "-x $HOME", 'a"b\\c%n', "Zürich Süd", "prometheus", "A b", "a/../b: #"]
