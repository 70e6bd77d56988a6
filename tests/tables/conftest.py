from importlib import import_module

import pytest
from click.testing import CliRunner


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
