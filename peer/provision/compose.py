"""A Compose project in which each edge of the graph is a Docker network of two containers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from ipaddress import IPv4Network
from typing import Any
from zlib import crc32

from peer.errors import BaygoError
from peer.provision.deployment import METRICS_PORT, ROWS_FILE, Deployment, safe_name
from peer.provision.keys import holders
from peer.provision.monitoring import grafana_files, prometheus_files
from peer.provision.output import File, Output, template, under, without_expansion
from peer.provision.source import build_context
from peer.provision.yaml_text import MERGE, Inherited, yaml_file
from peer.study.offer import UNNAMED

PROMETHEUS_IMAGE = "prom/prometheus:v2.53.4"
GRAFANA_IMAGE = "grafana/grafana:11.6.3"

_NETWORK_FILE = "/etc/baygo/network.toml"
_NETWORK_MOUNT = "./deploy/network:/etc/baygo:ro"
# Room for the gateway, two agents or an agent and Prometheus, and the operator.
_PREFIX = 29
_CONFINED = {"cap_drop": ["ALL"], "security_opt": ["no-new-privileges:true"]}
_PREFACE = """\
#
#   docker compose up                                Grafana at http://127.0.0.1:3000
#   docker compose run --rm operator status .        how every agent stands
#   docker compose run --rm operator study list .    the studies that have been submitted
#
"""


def compose_project(
    deployment: Deployment, pool: IPv4Network | None = None, in_checkout: bool = False
) -> Output:
    """In a checkout the image is built from the source there; elsewhere from a copy."""
    mounted = [
        (a, path) for a in deployment.network.members for path in deployment.sources(a).values()
    ]
    in_checkout &= not deployment.code.files()
    for agent, path in mounted:
        if not path.exists():
            raise BaygoError(f"{path}, the data of {agent}, is not a file on this machine")
    # The project has an authority of its own, which signs the list when it issues the keys.
    deployment = replace(deployment, settings=deployment.settings | {"signed_list": None})
    agents = list(deployment.network.members)
    base = Inherited(
        image=f"{deployment.name}:{deployment.extras or 'small'}",
        pull_policy="never",
        read_only=True,
        tmpfs=["/tmp"],
        **_CONFINED,
    )
    pairs = (name for agent in agents for name in _networks_of(deployment, agent))
    subnets = _subnets(list(dict.fromkeys(pairs)), pool or _usual_pool(deployment.name))
    owners = ["keys", "operator", *map(safe_name, agents)]
    project = {
        "name": deployment.name,
        "x-baygo": base,
        "services": {
            "keys": {MERGE: base, **_keys(deployment, in_checkout)},
            **{safe_name(agent): {MERGE: base, **_agent(deployment, agent)} for agent in agents},
            "operator": {MERGE: base, **_operator(agents)},
            "prometheus": _prometheus(agents),
            "grafana": _grafana(),
        },
        "networks": {
            "default": {},
            **{
                name: {"internal": True, "ipam": {"config": [{"subnet": subnet}]}}
                for name, subnet in subnets.items()
            },
        },
        "volumes": {
            **{f"{owner}_key": {} for owner in owners},
            **{f"{owner}_state": {} for owner in (*owners[2:], "prometheus", "grafana")},
        },
    }
    targets = {agent: f"{safe_name(agent)}:{METRICS_PORT}" for agent in agents}
    files = {
        **under("network", deployment.container_files(safe_name)),
        **under("prometheus", prometheus_files(deployment.name, targets)),
        **under("grafana", grafana_files()),
        **{f"rows/{safe_name(a)}/{ROWS_FILE}": File(site) for a, site in deployment.rows.items()},
        **{
            f"rules/{safe_name(agent)}/{name}": File(content)
            for agent in agents
            for name, content in deployment.rules(agent).items()
        },
    }
    if in_checkout:
        files["Dockerfile"] = File(template("Dockerfile"))
    else:
        files |= under("image", build_context(deployment.code))
    return Output(
        {"docker-compose.yml": yaml_file(project, preface=_PREFACE), **under("deploy", files)},
        mark="docker-compose.yml",
        # The engine mounts what lies inside, which the container's user can then read.
        private=("deploy/rows",) if deployment.rows else (),
        notes=tuple(
            f"{agent} reads {path} as user 10001, who must be able to read it."
            for agent, path in mounted
        ),
    )


def _keys(deployment: Deployment, in_checkout: bool) -> dict[str, Any]:
    """Runs before the agents, and builds the image that they share."""
    agents = deployment.network.members
    source = {"context": ".", "dockerfile": "deploy/Dockerfile"}
    arguments = {"EXTRAS": deployment.extras, "MEMBERS": str(len(agents))}
    volumes = [
        f"{safe_name(identity.agent) if identity.agent else identity.role}_key:/keys/{folder}"
        for folder, identity in holders(agents).items()
    ]
    return {
        "build": {**(source if in_checkout else {"context": "deploy/image"}), "args": arguments},
        "pull_policy": "build",
        "command": ["deploy", "keys", _NETWORK_FILE, "/keys"],
        "network_mode": "none",
        "healthcheck": {"disable": True},
        "volumes": [_NETWORK_MOUNT, "keys_key:/keys/authority", *volumes],
    }


def _agent(deployment: Deployment, agent: str) -> dict[str, Any]:
    name = safe_name(agent)
    command = ["agent", _NETWORK_FILE, f"--id={agent}", "--state=/state"]
    volumes: list[Any] = [_NETWORK_MOUNT, f"{name}_key:/credentials:ro", f"{name}_state:/state"]
    data = {}
    if agent in deployment.rows:
        data[UNNAMED] = f"/data/{ROWS_FILE}"
        volumes.append(f"./deploy/rows/{name}:/data:ro")
    for data_set, path in deployment.sources(agent).items():
        data[data_set] = f"/data{'' if data_set == UNNAMED else f'-sets/{data_set}'}/{path.name}"
        source, target = without_expansion(str(path)), without_expansion(data[data_set])
        volumes.append({"type": "bind", "source": source, "target": target, "read_only": True})
    volumes += [f"./deploy/rules/{name}:/rules:ro"] * len(deployment.rules(agent))
    command += deployment.arguments(agent, data, "/rules")
    return {
        "command": [without_expansion(argument) for argument in command],
        "depends_on": {"keys": {"condition": "service_completed_successfully"}},
        "restart": "unless-stopped",
        "stop_grace_period": "30s",
        "volumes": volumes,
        "networks": _networks_of(deployment, agent),
    }


def _operator(agents: Sequence[str]) -> dict[str, Any]:
    """Runs only when asked, to call any agent."""
    return {
        "profiles": ["operator"],
        "command": ["status", _NETWORK_FILE],
        "healthcheck": {"disable": True},
        "volumes": [_NETWORK_MOUNT, "operator_key:/credentials:ro"],
        "networks": [_monitoring(agent) for agent in agents],
    }


def _prometheus(agents: Sequence[str]) -> dict[str, Any]:
    return {
        "image": PROMETHEUS_IMAGE,
        **_CONFINED,
        "restart": "unless-stopped",
        "ports": ["127.0.0.1:9090:9090"],
        "volumes": ["./deploy/prometheus:/etc/prometheus:ro", "prometheus_state:/prometheus"],
        "networks": ["default", *map(_monitoring, agents)],
        # It is on every agent's monitoring network, and must be no router between them.
        "sysctls": {"net.ipv4.ip_forward": "0"},
        "healthcheck": _check("promtool", "query", "instant", "http://127.0.0.1:9090", "1"),
    }


def _grafana() -> dict[str, Any]:
    return {
        "image": GRAFANA_IMAGE,
        **_CONFINED,
        "restart": "unless-stopped",
        "ports": ["127.0.0.1:3000:3000"],
        "environment": {
            "GF_AUTH_ANONYMOUS_ENABLED": "true",
            "GF_AUTH_ANONYMOUS_ORG_ROLE": "Viewer",
            "GF_AUTH_DISABLE_LOGIN_FORM": "true",
            "GF_AUTH_BASIC_ENABLED": "false",
            "GF_ANALYTICS_REPORTING_ENABLED": "false",
            "GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH": "/etc/grafana/provisioning/dashboards/"
            "baygo.json",
        },
        "volumes": [
            *(
                f"./deploy/grafana/{kind}:/etc/grafana/provisioning/{kind}:ro"
                for kind in ("datasources", "dashboards")
            ),
            "grafana_state:/var/lib/grafana",
        ],
        "healthcheck": _check("wget", "-q", "-O", "/dev/null", "http://127.0.0.1:3000/api/health"),
    }


def _check(*command: str) -> dict[str, Any]:
    return {"test": ["CMD", *command], "interval": "10s", "start_period": "60s"}


def _monitoring(agent: str) -> str:
    """One for each agent: on a shared one, every agent could reach every other."""
    return f"{safe_name(agent)}_prometheus"


def _networks_of(deployment: Deployment, agent: str) -> list[str]:
    ends = (sorted(map(safe_name, (agent, other))) for other in deployment.neighbours(agent))
    return [*map("_".join, ends), _monitoring(agent)]


def _usual_pool(project: str) -> IPv4Network:
    """By name, so that two projects on one machine seldom overlap."""
    return IPv4Network(f"10.{128 + crc32(project.encode()) % 112}.0.0/16")


def _subnets(names: Sequence[str], pool: IPv4Network) -> dict[str, str]:
    """Docker's own pools last for about 30 networks, so each is given a small subnet.

    A name decides its place, so that a change to the graph leaves the other networks alone.
    """
    size = 1 << (32 - _PREFIX)
    if len(names) > (room := pool.num_addresses // size):
        raise BaygoError(
            f"this graph needs {len(names):,} Docker networks, one an edge and one an agent, and "
            f"{pool} has room for {room:,}: use a sparser graph, a wider --subnet, or Kubernetes"
        )
    places: dict[int, str] = {}
    for name in names:
        place = crc32(name.encode()) % room
        while place in places:
            place = (place + 1) % room
        places[place] = name
    return {name: f"{pool[place * size]}/{_PREFIX}" for place, name in places.items()}
