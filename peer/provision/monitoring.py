"""The settings of Prometheus and Grafana for a network."""

from __future__ import annotations

import json
from collections.abc import Mapping

from peer.provision.alerts import SCRAPE_SECONDS, rule_groups
from peer.provision.dashboard import dashboard
from peer.provision.output import File
from peer.provision.yaml_text import yaml_file


def prometheus_files(job: str, targets: Mapping[str, str]) -> dict[str, File]:
    """`targets` has each agent's HOST:PORT."""
    scrape = {
        "job_name": job,
        "scrape_interval": f"{SCRAPE_SECONDS}s",
        # The target's label puts the agent's name on `up`, and equals the one that it sends.
        "honor_labels": True,
        "static_configs": [
            {"targets": [address], "labels": {"agent": agent, "service": "baygo"}}
            for agent, address in targets.items()
        ],
    }
    return {
        "prometheus.yml": yaml_file({"rule_files": ["alerts.yml"], "scrape_configs": [scrape]}),
        "alerts.yml": yaml_file({"groups": rule_groups()}),
    }


def dashboard_file() -> File:
    return File(json.dumps(dashboard(), indent=1) + "\n")


def grafana_files() -> dict[str, File]:
    source = {
        "name": "Prometheus",
        "uid": "prometheus",
        "type": "prometheus",
        "access": "proxy",
        "url": "http://prometheus:9090",
        "isDefault": True,
        "jsonData": {"timeInterval": f"{SCRAPE_SECONDS}s"},
    }
    provider = {
        "name": "baygo",
        "type": "file",
        "options": {"path": "/etc/grafana/provisioning/dashboards"},
    }
    return {
        "datasources/prometheus.yml": yaml_file({"apiVersion": 1, "datasources": [source]}),
        "dashboards/provider.yml": yaml_file({"apiVersion": 1, "providers": [provider]}),
        "dashboards/baygo.json": dashboard_file(),
    }
