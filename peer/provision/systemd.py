"""A bundle for each device: its settings, its own key and rows, a unit, and how to install it."""

from __future__ import annotations

from pathlib import Path

from peer.membership.members import Member, is_loopback, split_address
from peer.provision.code import FOLDER
from peer.provision.deployment import AGENT_PORT, ROWS_FILE, Deployment, safe_name
from peer.provision.monitoring import dashboard_file, prometheus_files
from peer.provision.output import HEADER, File, Output, template, under, without_expansion
from peer.provision.source import source_archive
from peer.study.offer import UNNAMED

_SOURCE = "baygo-source.zip"
_CONFINEMENT = {
    "NoNewPrivileges": "yes",
    "CapabilityBoundingSet": "",
    "UMask": "0077",
    "ProtectSystem": "strict",
    "PrivateTmp": "yes",
    "ProtectClock": "yes",
    "ProtectControlGroups": "yes",
    "ProtectHostname": "yes",
    "ProtectKernelLogs": "yes",
    "ProtectKernelModules": "yes",
    "ProtectKernelTunables": "yes",
    "ProtectProc": "invisible",
    "LockPersonality": "yes",
    "RemoveIPC": "yes",
    "RestrictNamespaces": "yes",
    "RestrictRealtime": "yes",
    "RestrictSUIDSGID": "yes",
    # gRPC and the resolver list the machine's addresses over netlink.
    "RestrictAddressFamilies": "AF_INET AF_INET6 AF_NETLINK AF_UNIX",
    "SystemCallArchitectures": "native",
    "SystemCallFilter": "@system-service",
    "SystemCallErrorNumber": "EPERM",
}


def systemd_bundles(deployment: Deployment) -> Output:
    members, notes = _addressed(deployment)
    shared, source = deployment.shared_files(members), source_archive()
    wanted = f"./{_SOURCE}" + (f"[{deployment.extras}]" if deployment.extras else "")
    files: dict[str, File] = {}
    for agent in members:
        keys = {name: File(content, 0o600) for name, content in deployment.keys(agent).items()}
        settings = {**shared, **under("credentials", keys)}
        if agent in deployment.rows:
            settings[ROWS_FILE] = File(deployment.rows[agent], 0o600)
        settings |= {name: File(content) for name, content in deployment.rules(agent).items()}
        unit = unit_name(deployment, agent)
        bundle = {
            f"{unit}.service": File(_unit(deployment, agent, unit)),
            "install.sh": File(template("install.sh"), 0o755),
            "requirements.txt": File(f"{wanted}\n"),
            **deployment.code.files(),
            **under("settings", settings),
            _SOURCE: source,
        }
        if deployment.extras and not deployment.settings.keys.get("device", "").startswith("cuda"):
            bundle["install-torch.sh"] = File(template("install-torch.sh"))
        files |= under(safe_name(agent), bundle)
    notes += [
        f"{agent} reads {path} on its device, where the user baygo must be able to read it."
        for agent in members
        for path in deployment.sources(agent).values()
    ]
    targets = {agent: found for agent, each in members.items() if (found := _metrics_at(each))}
    files |= under("prometheus", prometheus_files(deployment.name, targets))
    files["grafana/baygo.json"] = dashboard_file()
    private = tuple(map(safe_name, members))
    return Output(files, "prometheus/prometheus.yml", private, tuple(notes))


def unit_name(deployment: Deployment, agent: str) -> str:
    return f"baygo-{deployment.name.removeprefix('baygo-')}_{safe_name(agent)}"


def _addressed(deployment: Deployment) -> tuple[dict[str, Member], list[str]]:
    members = dict(deployment.network.members)
    if not any(member.address for member in members.values()):
        for agent, member in members.items():
            address = f"{safe_name(agent)}:{AGENT_PORT}"
            members[agent] = member.model_copy(update={"address": address})
        return members, ["No member has an address, so each is dialled by its bundle's name."]
    local = [name for name, each in members.items() if each.address and is_loopback(each.address)]
    if local and len(members) > 1:
        return members, [
            f"No other device can dial {', '.join(local)[:200]} at a loopback address: "
            "`baygo member add NETWORK ID --address HOST:PORT` changes one."
        ]
    return members, []


def _metrics_at(member: Member) -> str | None:
    if member.metrics is None:
        return None
    host, port = split_address(member.metrics)
    if host not in ("0.0.0.0", "::"):
        # A device's loopback is out of any scraper's reach.
        remote = member.address is not None and not is_loopback(member.address)
        return None if remote and is_loopback(member.metrics) else member.metrics
    return member.address and f"{member.address.rpartition(':')[0]}:{port}"


def _unit(deployment: Deployment, agent: str, name: str) -> str:
    settings = Path("/etc/baygo", name)
    sources = deployment.sources(agent)
    data = sources | ({UNNAMED: settings / ROWS_FILE} if agent in deployment.rows else {})
    arguments = [
        f"--id={agent}",
        f"--state=/var/lib/baygo/{name}",
        *deployment.arguments(agent, data, settings),
    ]
    environment = f"MALLOC_ARENA_MAX=2 PYTHONPATH=/opt/baygo/{name}/{FOLDER}:{settings}"
    if deployment.extras:
        # Where libraries keep the pretrained weights that they download. The user has no home.
        environment += f" XDG_CACHE_HOME=/var/lib/baygo/{name}/cache"
    start = [f"/opt/baygo/{name}/bin/baygo", "agent", str(settings), *map(_word, arguments)]
    sections = {
        "Unit": {
            "Description": f"BayGO agent {safe_name(agent)} of {deployment.name}",
            "After": "network.target",
            # Never give up: the cause, such as a disk or a file, may come back at any time.
            "StartLimitIntervalSec": "0",
        },
        "Service": {
            "Type": "exec",
            "ExecStart": " ".join(start),
            "User": "baygo",
            "Group": "baygo",
            "WorkingDirectory": str(settings),
            "StateDirectory": f"baygo/{name}",
            "StateDirectoryMode": "0700",
            "Environment": environment,
            "Restart": "on-failure",
            "RestartSec": "10",
            "TimeoutStopSec": "60",
            "ProtectHome": "read-only" if sources else "yes",
            # torch may want a GPU, and generates machine code.
            "PrivateDevices": "no" if deployment.extras else "yes",
            "MemoryDenyWriteExecute": "no" if deployment.extras else "yes",
            **_CONFINEMENT,
        },
        "Install": {"WantedBy": "multi-user.target"},
    }
    if deployment.extras:
        # It implies a list of allowed devices, which would shut out a GPU.
        del sections["Service"]["ProtectClock"]
    return HEADER + "\n".join(
        f"[{title}]\n" + "".join(f"{key}={value}\n" for key, value in keys.items())
        for title, keys in sections.items()
    )


def _word(text: str) -> str:
    """One argument of a command line, in which systemd expands nothing."""
    escaped = "".join(f"\\x{ord(c):02x}" if c in '\\"' or c < " " else c for c in text)
    return '"' + without_expansion(escaped).replace("%", "%%") + '"'
