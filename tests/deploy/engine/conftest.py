import os
import shutil

import pytest

from tests.deploy.engine.stack import docker


@pytest.fixture(scope="session", autouse=True)
def engine():
    """These tests build an image and start containers, so only on an engine that is named."""
    if "DOCKER_HOST" not in os.environ:
        pytest.skip("DOCKER_HOST names no Docker engine, such as unix:///var/run/docker.sock")
    if "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("the Docker tests share one project and port 9090: run them without -n")
    if not shutil.which("docker") or not docker("ps", check=False):
        pytest.skip("no Docker engine answers at DOCKER_HOST")
    if not docker("compose", "version", check=False):
        pytest.skip("Docker has no Compose plug-in")
