"""Manifests: for each agent a stateful set of one, its own secret, and a policy for its edges."""

from __future__ import annotations

import shlex
import tempfile
from base64 import b64encode
from pathlib import Path
from typing import Any

from peer.data.rows import Site
from peer.data.shards import write_site
from peer.errors import BaygoError
from peer.provision.deployment import AGENT_PORT, METRICS_PORT, ROWS_FILE, Deployment, safe_name
from peer.provision.monitoring import dashboard_file, prometheus_files
from peer.provision.output import File, Output, under, without_expansion
from peer.provision.source import build_context
from peer.provision.yaml_text import yaml_file
from peer.study.offer import UNNAMED

_USER = 10001
_AGENT_LABEL = "baygo/agent"
_ALL_AGENTS = {"app.kubernetes.io/name": "baygo"}
# A secret or a config map holds 1 MiB at most.
_MOST_INLINE_BYTES = 900_000

Manifest = dict[str, Any]


def kubernetes_manifests(deployment: Deployment, image: str, monitoring: str) -> Output:
    """`monitoring` is the namespace from which metrics may be read."""
    space, agents = deployment.name, list(deployment.network.members)

    def host(agent: str) -> str:
        return f"{safe_name(agent)}.{space}.svc"

    files, secrets, uploads = {}, [], []
    manifests = [_namespace(space), _settings(space, deployment.container_files(host))]
    for agent in agents:
        name, keys = safe_name(agent), deployment.keys(agent)
        # A certificate's file name may hold what a secret's key may not.
        paths = dict(zip(("authority.crt", "tls.crt", "tls.key"), keys, strict=False))
        secret = {key: keys[path] for key, path in paths.items()}
        inline, sources = deployment.rules(agent), deployment.sources(agent)
        data = {
            data_set: f"/state/data{f'-{data_set}' * (data_set != UNNAMED)}{_suffixes(path)}"
            for data_set, path in sources.items()
        }
        if agent in deployment.rows:
            if len(rows := _shard(deployment.rows[agent])) <= _MOST_INLINE_BYTES:
                inline[ROWS_FILE], data[UNNAMED] = rows, f"/credentials/{ROWS_FILE}"
            else:
                sources[UNNAMED], data[UNNAMED] = (
                    Path(f"rows/{name}.safetensors"),
                    f"/state/{ROWS_FILE}",
                )
                files[str(sources[UNNAMED])] = File(rows, 0o600)
        secret, paths = secret | inline, paths | {each: each for each in inline}
        uploads += [f"upload {name} {shlex.join([str(sources[n]), data[n]])}\n" for n in sources]
        secrets.append(_manifest("v1", "Secret", space, name, data=_encoded(secret)))
        pod = _pod(deployment, agent, image, paths, data, [data[each] for each in sources])
        manifests += [
            _service(space, name),
            _stateful_set(space, name, pod),
            _policy(space, name, [safe_name(n) for n in deployment.neighbours(agent)], monitoring),
        ]
    if uploads:
        files["upload-rows.sh"] = File(_UPLOAD.format(space=space) + "".join(uploads), 0o755)
    targets = {agent: f"{host(agent)}:{METRICS_PORT}" for agent in agents}
    files |= {
        "agents.yaml": yaml_file(*manifests),
        "secrets.yaml": yaml_file(*secrets, mode=0o600),
        **under("prometheus", prometheus_files(space, targets)),
        "grafana/baygo.json": dashboard_file(),
        **under("image", build_context(deployment.code)),
    }
    note = "Some rows travel outside the manifests: after applying them, run upload-rows.sh."
    return Output(files, "agents.yaml", notes=(note,) if uploads else ())


_UPLOAD = """\
#!/bin/sh
# Copies each site's data into its own agent's volume. An agent waits for it before it first starts.
set -eu
cd "$(dirname "$0")"

archive=$(mktemp)
trap 'rm -f "$archive"' EXIT

upload() {{
    file=$2 place='mv "$1.part" "$1"'
    if [ -d "$2" ]; then
        tar -chf "$archive" -C "$2" .
        file=$archive
        place='rm -rf "$1.new" && mkdir "$1.new" && tar -xf "$1.part" -C "$1.new" &&
            rm -rf "$1.part" "$1" && mv "$1.new" "$1"'
    fi
    size=$(wc -c <"$file")
    for _ in $(seq 60); do
        for container in agent rows; do
            kubectl exec --stdin --namespace {space} "$1-0" --container $container -- \\
                sh -c 'cat >"$1.part" && [ $(wc -c <"$1.part") -eq $2 ] && '"$place" \\
                sh "$3" "$size" <"$file" && return
        done
        sleep 5
    done
    return 1
}}

"""


def _suffixes(path: Path) -> str:
    return "".join(path.suffixes[-2:])


def _shard(site: Site) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        write_site(site, path := Path(folder, ROWS_FILE))
        return path.read_bytes()


def _encoded(contents: dict[str, bytes]) -> dict[str, str]:
    return {name: b64encode(content).decode() for name, content in contents.items()}


def _manifest(version: str, kind: str, space: str, name: str, **body: Any) -> Manifest:
    metadata = {"name": name, "namespace": space, "labels": _ALL_AGENTS}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}


def _namespace(space: str) -> Manifest:
    metadata = {"name": space, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}


def _settings(space: str, files: dict[str, File]) -> Manifest:
    texts = {name: each.content for name, each in files.items() if isinstance(each.content, str)}
    blobs = {name: each.content for name, each in files.items() if isinstance(each.content, bytes)}
    size = sum(len(text.encode()) for text in texts.values()) + sum(map(len, blobs.values()))
    if size > _MOST_INLINE_BYTES:
        raise BaygoError(
            f"every agent needs {' and '.join(files)}, of {size:,} bytes; the limit for a config "
            f"map is {_MOST_INLINE_BYTES:,}"
        )
    return _manifest("v1", "ConfigMap", space, "network", data=texts, binaryData=_encoded(blobs))


def _service(space: str, name: str) -> Manifest:
    spec = {
        "clusterIP": "None",
        # Prometheus should see a failed scrape, and a neighbour a refusal, not a missing name.
        "publishNotReadyAddresses": True,
        "selector": {_AGENT_LABEL: name},
        "ports": [{"name": "grpc", "port": AGENT_PORT}, {"name": "metrics", "port": METRICS_PORT}],
    }
    return _manifest("v1", "Service", space, name, spec=spec)


def _stateful_set(space: str, name: str, pod: Manifest) -> Manifest:
    scrape = {"prometheus.io/scrape": "true", "prometheus.io/port": str(METRICS_PORT)}
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "2Gi"}}}
    spec = {
        "serviceName": name,
        "replicas": 1,
        "selector": {"matchLabels": {_AGENT_LABEL: name}},
        "template": {
            "metadata": {"labels": {**_ALL_AGENTS, _AGENT_LABEL: name}, "annotations": scrape},
            "spec": pod,
        },
        "volumeClaimTemplates": [{"metadata": {"name": "state"}, "spec": claim}],
    }
    return _manifest("apps/v1", "StatefulSet", space, name, spec=spec)


def _pod(
    deployment: Deployment,
    agent: str,
    image: str,
    secret_paths: dict[str, str],
    data: dict[str, str],
    awaited: list[str],
) -> Manifest:
    arguments = ["agent", "/etc/baygo", f"--id={agent}", "--state=/state/agent"]
    arguments += deployment.arguments(agent, data, "/credentials")
    state = {"name": "state", "mountPath": "/state"}
    confined = {
        "image": image,
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    probe = {"httpGet": {"path": "/metrics", "port": "metrics"}, "timeoutSeconds": 8}
    cpu, memory = ("1", "1Gi") if deployment.extras else ("50m", "192Mi")
    container = {
        "name": "agent",
        **confined,
        "args": [without_expansion(argument) for argument in arguments],
        "ports": [
            {"name": "grpc", "containerPort": AGENT_PORT},
            {"name": "metrics", "containerPort": METRICS_PORT},
        ],
        "resources": {"requests": {"cpu": cpu, "memory": memory}},
        # Reading a large table comes before the first answer.
        "startupProbe": {**probe, "periodSeconds": 2, "failureThreshold": 300},
        "readinessProbe": probe,
        "livenessProbe": {**probe, "failureThreshold": 6},
        "volumeMounts": [
            {"name": "network", "mountPath": "/etc/baygo", "readOnly": True},
            {"name": "secret", "mountPath": "/credentials", "readOnly": True},
            {"name": "scratch", "mountPath": "/tmp"},
            state,
        ],
    }
    wait = ["sh", "-c", 'for f; do until [ -e "$f" ]; do sleep 1; done; done', "sh", *awaited]
    waiter = {"name": "rows", **confined, "command": [without_expansion(word) for word in wait]}
    items = [{"key": key, "path": path} for key, path in secret_paths.items()]
    secret = {"secretName": safe_name(agent), "defaultMode": 0o440, "items": items}
    return {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 60,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "fsGroup": _USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        **({"initContainers": [{**waiter, "volumeMounts": [state]}]} if awaited else {}),
        "containers": [container],
        "volumes": [
            {"name": "network", "configMap": {"name": "network"}},
            {"name": "secret", "secret": secret},
            {"name": "scratch", "emptyDir": {}},
        ],
    }


def _policy(space: str, name: str, neighbours: list[str], monitoring: str) -> Manifest:
    """Whatever it does not list is shut out, in both directions."""

    def ports(number: int, *protocols: str) -> list[dict[str, Any]]:
        return [{"protocol": protocol, "port": number} for protocol in protocols or ("TCP",)]

    def namespace(name: str) -> dict[str, Any]:
        return {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}

    peers = [{"podSelector": {"matchLabels": {_AGENT_LABEL: other}}} for other in neighbours]
    clients = {"podSelector": {"matchLabels": {"baygo/client": "true"}}}
    # A rule with no peers would allow all of them.
    dialling = [{"to": peers, "ports": ports(AGENT_PORT)}] if peers else []
    spec = {
        "podSelector": {"matchLabels": {_AGENT_LABEL: name}},
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [
            {"from": [*peers, clients], "ports": ports(AGENT_PORT)},
            {"from": [namespace(monitoring)], "ports": ports(METRICS_PORT)},
        ],
        # Names may be served by the node or by any namespace, depending on the cluster.
        "egress": [*dialling, {"ports": ports(53, "UDP", "TCP")}],
    }
    return _manifest("networking.k8s.io/v1", "NetworkPolicy", space, name, spec=spec)
