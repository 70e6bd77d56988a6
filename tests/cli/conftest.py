import signal
import subprocess
import sys

import pytest

from tests.problems import pooled, regression_sites

COMMAND = [sys.executable, "-m", "peer"]


@pytest.fixture
def baygo(tmp_path):
    def run(*arguments, status=0, **more):
        done = subprocess.run(
            [*COMMAND, *map(str, arguments)], cwd=tmp_path, capture_output=True, text=True, **more
        )
        assert "Traceback" not in done.stderr
        assert status is None or done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture
def start(tmp_path):
    """Starts commands in the background, each in a process group of its own."""
    started = []
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def popen(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*COMMAND, *map(str, arguments)]
        started.append(subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes))
        return started[-1]

    yield popen
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def table(tmp_path):
    rows = pooled(regression_sites([30, 30, 30]))
    rows.to_csv(tmp_path / "table.csv", index=False)
    return rows
