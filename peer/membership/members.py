"""The members of a network, their addresses, and the conditions on the edges between them."""

from __future__ import annotations

from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from peer.graph.trees import Branch
from peer.membership.signing import NO_KEYS, Keyring
from peer.options import Location, Names, Options, Sources

MOST_MEMBERS = 20_000


@dataclass(frozen=True)
class Roster:
    """One agent's place in the network. All the tuples are sorted."""

    me: str
    neighbours: tuple[str, ...]
    members: tuple[str, ...]
    removed: tuple[str, ...] = ()
    keyring: Keyring = NO_KEYS
    branch: Branch | None = field(default=None, compare=False)  # it matters only at the start


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ValueError(f"{address!r} is not HOST:PORT (put an IPv6 host in brackets)")


def is_loopback(address: str) -> bool:
    host = split_address(address)[0]
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _bindable(address: str) -> str:
    split_address(address)
    return address


def _diallable(address: str) -> str:
    if split_address(address)[0] in ("0.0.0.0", "::"):
        raise ValueError(
            f"{address} cannot be dialled: give the host by which neighbours reach this agent, "
            "and put the wildcard under `listen`"
        )
    return address


def check_id(name: str) -> str:
    if not 0 < len(name) <= 64 or not name.isprintable() or name != name.strip():
        raise ValueError(f"{name[:80]!r} is no id: use 1 to 64 printable characters, unpadded")
    return name


AgentId = Annotated[str, AfterValidator(check_id)]
Bindable = Annotated[str, AfterValidator(_bindable)]


class Member(Options):
    # Where neighbours dial it. Without one it does not listen, and dials them.
    address: Annotated[str, AfterValidator(_diallable)] | None = None
    listen: Bindable | None = None
    metrics: Bindable | None = None
    neighbours: Names | None = None
    data: Sources = ()
    state: Location | None = None
    # The site's floors, policy and further data. `baygo deploy` starts its agent with them.
    min_rows: int | None = Field(default=None, ge=1)
    privacy: Literal["open", "masked"] | None = None
    approve: Literal["manual", "all"] | Location | None = None
    allow_modules: Names = ()
    data_sets: dict[str, Location] = Field(default_factory=dict)

    @property
    def site_arguments(self) -> list[str]:
        """For `baygo agent`, which lets no network file lower a floor, approve or offer more."""
        floors = {"min-rows": self.min_rows, "privacy": self.privacy, "approve": self.approve}
        return [
            *(f"--{name}={value}" for name, value in floors.items() if value),
            *(f"--allow-module={name}" for name in self.allow_modules),
            *(f"--data={name}={path}" for name, path in self.data_sets.items()),
        ]

    @property
    def bind(self) -> str | None:
        if self.listen or self.address is None or is_loopback(self.address):
            return self.listen or self.address
        # A name may resolve to an address, such as a router's, that is not this machine's own.
        return f"[::]:{split_address(self.address)[1]}"


class Edge(Options):
    """Conditions that the two agents impose on their own link, to rehearse a real one."""

    between: tuple[str, str]
    delay_ms: float = Field(0, ge=0, le=4000)  # each way
    kbit_per_s: float | None = Field(None, ge=1)
    outage_every_s: float | None = Field(None, gt=0)
    outage_for_s: float = Field(0, ge=0)
