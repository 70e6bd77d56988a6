"""The experiments by name: whatever modules are in `papers`."""

from __future__ import annotations

from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING

from peer.experiments import papers

if TYPE_CHECKING:
    from peer.experiments.bench import Bench
    from peer.experiments.findings import Findings


def names() -> list[str]:
    modules = (module.name for module in iter_modules(papers.__path__))
    return sorted(name.replace("_", "-") for name in modules if not name.startswith("_"))


def reproduce(name: str, bench: Bench) -> Findings:
    module = import_module(f"{papers.__name__}.{name.replace('-', '_')}")
    findings: Findings = module.reproduce(bench)
    return findings
