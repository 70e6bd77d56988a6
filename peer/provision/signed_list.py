"""The authority's side of the list of members: signing it, and handing it to the agents."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

from peer.beliefs.parcel import InvalidParcel
from peer.errors import BaygoError
from peer.membership.credentials import (
    AUTHORITY,
    OPERATOR,
    PREDICTOR,
    Credentials,
    Identity,
    Role,
    issued_certificate,
)
from peer.membership.documents import Document
from peer.membership.member_list import (
    LIST_FILE,
    MemberList,
    as_text,
    checked_list_in,
    list_in,
    trusting,
)
from peer.membership.network import Network
from peer.membership.signing import Keyring
from peer.storage import write_atomically

T = TypeVar("T")

_CALL_SECONDS = 3.0
_MOST_CALLS_AT_ONCE = 64


def sign_list(network: Network, folder: Path, keys: Mapping[Identity, bytes] | None = None) -> str:
    """The linked network's list, as the next version unless nothing has changed.

    `keys` are new certificates, or empty to revoke. A holder that the last list did not name is
    listed with its certificate in `folder`, the authority's.
    """
    authority = Keyring(network.name, Credentials.load(folder, AUTHORITY))
    last = checked_list_in(network.model_copy(update={"credentials": folder}), authority)
    before = MemberList.read(last) if last else MemberList(members={}, certificates={})
    if back := sorted(set(before.removed) - set(network.removed)):
        raise BaygoError(f"{back[0]} was removed for good: put it back under `removed`")
    holders = OPERATOR, PREDICTOR, *(Identity(Role.AGENT, name) for name in network.members)
    found = {h: issued_certificate(folder, h) for h in holders if h not in before.trusted}
    certificates = {holder: each for holder, each in found.items() if each}
    listed = MemberList.of(network, certificates | before.trusted | dict(keys or {}))
    if last and listed.encode() == last.body:
        return as_text(last)
    return as_text(listed.signed(authority, last.version + 1 if last else 1))


def sign_into_folder(
    network: Network, folder: Path, keys: Mapping[Identity, bytes] | None = None
) -> str:
    """For a network file that is not to be rewritten. The list is kept beside the keys."""
    text = sign_list(network, folder, keys)
    write_atomically(folder / LIST_FILE, text.encode(), mode=0o644)
    return text


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """Never closed, since gRPC reports the end of an abandoned call to its loop later."""
    return asyncio.new_event_loop()


@dataclass(frozen=True)
class Courier:
    """Calls all the members that listen, with a certificate that is good for the list alone."""

    network: Network
    keyring: Keyring

    def newer_list(self) -> Document | None:
        """The newest that any agent has, if it is later than the file's."""
        from peer.runtime.list_exchange import fetch_list

        after = own.version if (own := list_in(self.network, self.keyring)) else 0
        answers = self._call_all(
            lambda name, address: fetch_list(address, name, self.keyring, after, _CALL_SECONDS)
        )
        newer = [found for _, found in answers.values() if found]
        return max(newer, key=lambda each: each.rank, default=None)

    def hand_out(self, listed: Document) -> list[str]:
        """Returns the agents that have taken it. Any key of theirs may answer, also an old one."""
        from peer.runtime.list_exchange import hand_over
        from peer.runtime.transport import open_channel

        async def hand(name: str, address: str) -> bool:
            async with open_channel(address, name, self.keyring.credentials) as channel:
                return await hand_over(channel, (listed,), _CALL_SECONDS) == listed.rank

        return [name for name, taken in self._call_all(hand).items() if taken]

    def _call_all(self, call: Callable[[str, str], Awaitable[T]]) -> dict[str, T]:
        from grpc.aio import AioRpcError

        from peer.runtime.transport import Unresolved

        answers: dict[str, T] = {}
        keyring = trusting(self.keyring, list_in(self.network, self.keyring))

        async def call_all() -> None:
            at_once = asyncio.Semaphore(_MOST_CALLS_AT_ONCE)

            async def call_one(name: str, address: str) -> None:
                with suppress(AioRpcError, Unresolved, InvalidParcel, TimeoutError):
                    async with at_once, asyncio.timeout(_CALL_SECONDS):
                        answers[name] = await call(name, address)

            members = self.network.members.items()
            called = [(n, each.address) for n, each in members if not keyring.is_revoked(n)]
            await asyncio.gather(*(call_one(name, address) for name, address in called if address))

        with ThreadPoolExecutor(1) as thread:  # the caller may be running a loop of its own
            thread.submit(_loop().run_until_complete, call_all()).result()
        return dict(sorted(answers.items()))
