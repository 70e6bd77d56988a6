"""The experiments by name. Each is a module with `reproduce(bench) -> Findings`."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from peer.experiments.bench import Bench
    from peer.experiments.findings import Findings

_PAPER = ("bodyfat", "mnist", "rate")
_TALK = (
    "diffusion",
    "smoothness",
    "weather",
    "subspace",
    "beamforming",
    "few-shot",
    "partial-mnist",
)
NAMES = (*_PAPER, *_TALK)


def reproduce(name: str, bench: Bench) -> Findings:
    source = "paper" if name in _PAPER else "talk"
    module = import_module(f"peer.experiments.{source}.{name.replace('-', '_')}")
    findings: Findings = module.reproduce(bench)
    return findings
