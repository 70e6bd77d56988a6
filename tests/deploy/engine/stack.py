"""A Compose project on a real engine, and its Prometheus."""

import json
import secrets
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlencode

import yaml


def docker(*arguments, folder=None, check=True):
    done = subprocess.run(
        ["docker", *arguments], cwd=folder, capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0 or not check, f"{arguments}\n{done.stdout}\n{done.stderr[-4000:]}"
    return done.stdout


def eventually(condition, seconds=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.25)
    return value


def query(expression):
    """Prometheus's answer as pairs of labels and value; none while it is starting."""
    connection = HTTPConnection("127.0.0.1", 9090, timeout=10)
    try:
        connection.request("GET", "/api/v1/query?" + urlencode({"query": expression}))
        response = connection.getresponse()
        body = response.read()
    except OSError:
        return []
    finally:
        connection.close()
    if response.status == 503:
        return []
    assert response.status == 200, f"{expression}: {body}"
    return [(s["metric"], float(s["value"][1])) for s in json.loads(body)["data"]["result"]]


def by_agent(expression):
    return {labels["agent"]: value for labels, value in query(expression)}


class Stack:
    """Under a project name of its own, so that it touches nobody's volumes."""

    def __init__(self, folder):
        self.folder, self.name = folder, f"baygo-trial-{secrets.token_hex(3)}"
        self.services = yaml.safe_load((folder / "docker-compose.yml").read_text())["services"]
        self.agents = [name for name, each in self.services.items() if "depends_on" in each]

    def compose(self, *arguments, check=True):
        return docker("compose", "-p", self.name, *arguments, folder=self.folder, check=check)

    def up(self):
        self.compose("up", "--detach", *(name for name in self.services if self._wanted(name)))

    def _wanted(self, name):
        return name != "grafana" and "profiles" not in self.services[name]

    def container(self, service):
        return f"{self.name}-{service}-1"

    def inspect(self, service):
        return json.loads(docker("inspect", self.container(service)))[0]

    def inside(self, service, *command):
        return docker("exec", self.container(service), *command)

    def in_each(self, *command):
        with ThreadPoolExecutor(len(self.agents)) as threads:
            answers = threads.map(lambda agent: self.inside(agent, *command), self.agents)
            return dict(zip(self.agents, answers, strict=True))

    def set_feed(self, flowing):
        self.in_each(*(("rm", "-f") if flowing else ("touch",)), "/state/pause-feed")

    def status(self):
        answer = self.compose("run", "--rm", "operator", "status", ".", "--json", check=False)
        return json.loads(answer)


@contextmanager
def running(folder):
    stack = Stack(folder)
    try:
        stack.up()
        yield stack
    finally:
        print(stack.compose("logs", "--tail", "12", *stack.agents, check=False), file=sys.stderr)
        stack.compose("down", "--volumes", check=False)
