"""Where torch computes, and with how many threads."""

from __future__ import annotations

import os
from pathlib import Path

import torch

from peer.errors import BaygoError


def choose_device(name: str) -> torch.device:
    """`auto` is the current GPU if there is one, and the CPU otherwise."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, found = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= found:
        raise BaygoError(f"the device {name} was asked for, but torch finds {found} CUDA devices")
    return torch.device("cuda", index)


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, within its container's quota, which torch ignores."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if all((cgroup / file).exists() for file in files):
            quota, period = " ".join((cgroup / file).read_text() for file in files).split()
            if quota.isdigit():
                return max(1, min(cores, int(quota) // int(period)))
    return cores


def limit_threads(wanted: int) -> None:
    """More threads than cores make torch tens of times slower, not just no faster."""
    torch.set_num_threads(min(wanted, usable_cores()))
