"""Which ports of this machine can be listened on."""

import random
import socket
from collections.abc import Iterable, Iterator

from peer.membership.members import split_address

# Below the range from which the system gives ports to outgoing connections.
_PORTS = range(20_000, 32_000)


def bind_problem(address: str) -> str | None:
    """What the system says against listening there, which gRPC does not pass on."""
    host, port = split_address(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        return (error.strerror or str(error)).partition(" (while")[0].lower()
    return None


def free_addresses() -> Iterator[str]:
    addresses = (f"127.0.0.1:{port}" for port in _shuffled())
    return (address for address in addresses if bind_problem(address) is None)


def _shuffled() -> Iterable[int]:
    return random.sample(_PORTS, len(_PORTS))
