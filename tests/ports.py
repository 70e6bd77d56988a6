import re
from pathlib import Path

from peer.runtime.ports import free_addresses


def on_free_ports(path):
    """`init` gives every network the same ports, and tests run side by side."""
    free, path = free_addresses(), Path(path)
    path.write_text(re.sub(r"127\.0\.0\.1:\d+", lambda _: next(free), path.read_text()))
