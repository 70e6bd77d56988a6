import re
import tomllib
from ipaddress import ip_network
from itertools import combinations
from pathlib import Path

import pytest
import yaml

from peer.errors import BaygoError
from peer.provision.compose import compose_project
from peer.provision.deployment import prepare, safe_name
from peer.study.files import read_network, read_settings

ROOT = Path(__file__).parents[2]


def project(folder):
    return yaml.safe_load((folder / "docker-compose.yml").read_text())


def test_the_committed_project_is_what_the_generator_writes():
    files = compose_project(
        prepare(read_settings(ROOT / "deploy/demo.toml")), in_checkout=True
    ).files
    for path, file in files.items():
        assert (ROOT / path).read_text() == file.content, (
            "run: baygo deploy compose deploy/demo.toml --out ."
        )


def test_images_are_pinned_and_only_the_dashboards_are_published():
    services = project(ROOT)["services"]
    bases = re.findall(r"^FROM (\S+)", (ROOT / "deploy/Dockerfile").read_text(), re.MULTILINE)
    for image in (*bases, services["prometheus"]["image"], services["grafana"]["image"]):
        assert re.search(r":v?\d+\.\d+\.\d+", image)
    assert {name: each["ports"] for name, each in services.items() if "ports" in each} == {
        "prometheus": ["127.0.0.1:9090:9090"],
        "grafana": ["127.0.0.1:3000:3000"],
    }


@pytest.mark.parametrize(("graph", "agents"), [("complete", 9), ("grid", 25), ("line", 1)])
def test_agents_share_a_network_exactly_if_they_are_neighbours(init, deploy, graph, agents):
    path = init(data=["demo"], graph=graph, agents=agents)
    members, written = read_network(path).members, project(deploy("compose", path))
    joined = {name: set(written["services"][name]["networks"]) for name in members}
    for one, other in combinations(members, 2):
        assert bool(joined[one] & joined[other]) == (other in members[one].neighbours)
    networks = [written["networks"][name] for name in set().union(*joined.values())]
    subnets = [ip_network(each["ipam"]["config"][0]["subnet"]) for each in networks]
    assert all(each["internal"] for each in networks)
    assert not any(one.overlaps(other) for one, other in combinations(subnets, 2))


def test_a_graph_that_outgrows_the_subnet_is_refused(init, deploy):
    path = init(data=["demo"], graph="complete", agents=9)
    with pytest.raises(BaygoError, match=r"needs 45 Docker networks.*room for 32"):
        deploy("compose", path, "--subnet", "10.9.9.0/24")


def test_ids_stay_text(init, deploy, awkward_ids):
    folder = deploy("compose", init(data=["demo"], agents=awkward_ids))
    services = project(folder)["services"]
    assert len(services) == len(awkward_ids) + 4
    for agent in awkward_ids:
        assert f"--id={agent.replace('$', '$$')}" in services[safe_name(agent)]["command"]
    assert list(read_network(folder / "deploy/network").members) == awkward_ids


def test_outside_a_checkout_the_build_context_is_the_whole_project(init, deploy):
    folder = deploy("compose", init(data=["demo"], agents=2))
    context = folder / project(folder)["services"]["keys"]["build"]["context"]
    made, own = (tomllib.loads((top / "pyproject.toml").read_text()) for top in (context, ROOT))

    def names(requirements):
        return {re.match(r"[\w-]+", each)[0].lower() for each in requirements}

    assert names(made["project"]["dependencies"]) == names(own["project"]["dependencies"])
    assert names(made["project"]["optional-dependencies"]["neural"]) == {"torch", "pillow"}
    assert made["project"]["scripts"] == own["project"]["scripts"]
    assert (made["build-system"], made["tool"]["setuptools"]) == (
        own["build-system"],
        own["tool"]["setuptools"],
    )
    assert (context / "peer/provision/templates/Dockerfile").exists()
