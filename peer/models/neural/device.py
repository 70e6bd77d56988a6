"""Where torch computes, and with how many threads."""

from __future__ import annotations

import torch

from peer.errors import BaygoError
from peer.limits import usable_cores


def choose_device(name: str) -> torch.device:
    """`auto` is the current GPU if there is one, and the CPU otherwise."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, found = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= found:
        raise BaygoError(f"the device {name} was asked for, but torch finds {found} CUDA devices")
    return torch.device("cuda", index)


def limit_threads(wanted: int) -> None:
    """More threads than cores make torch tens of times slower, not just no faster."""
    torch.set_num_threads(min(wanted, usable_cores()))
