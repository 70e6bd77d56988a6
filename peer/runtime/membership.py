"""A running agent's view of its network: its own file, under the newest signed list."""

from __future__ import annotations

import asyncio
import json
import logging
import random
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import grpc

from peer.beliefs.parcel import InvalidParcel
from peer.membership import member_list
from peer.membership.credentials import Identity, Role
from peer.membership.documents import Document, Kind
from peer.membership.gossip import Gossip
from peer.membership.member_list import MemberList, list_in
from peer.membership.network import Network
from peer.membership.signing import Keyring
from peer.protocol.messages import Piece, Taken
from peer.runtime.document_store import DocumentStore
from peer.runtime.gate import Gate
from peer.runtime.gossip_service import GossipService
from peer.runtime.list_exchange import fetch_list, hand_over
from peer.runtime.transport import Unresolved, open_channel
from peer.study.reports import AgentReport

log = logging.getLogger(__name__)

# Exponential back-off between exchanges, which starts again when a link is lost.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 10.0
_EXCHANGE_SECONDS = 10.0


@cache
def _software() -> str:
    from importlib.metadata import version

    return version("baygo")


def _read_versions(document: Document) -> tuple[str, int]:
    try:
        software, version = json.loads(document.body)
        if document.name == "" and isinstance(software, str) and isinstance(version, int):
            return software, version
    except (ValueError, TypeError):
        pass
    raise InvalidParcel("an agent's versions are malformed")


# Each agent's software and list, so that status can tell of those that cannot be called.
VERSIONS = Kind("versions", [Role.AGENT], 200, 1, _read_versions)


class Membership:
    """`file` is the linked network of the agent's own file.

    Without `state`, as in `baygo run`, that file alone says who is a member.
    """

    def __init__(
        self,
        me: str,
        file: Network,
        keyring: Keyring,
        state: Path | None,
        send: Callable[[str, Piece | Taken], None],
        reject: Callable[[str, str, InvalidParcel], None],
    ) -> None:
        self._me, self._file = me, file
        self._on_change: Callable[[], None] | None = None
        self._store = state and DocumentStore(state / "documents")
        self._handed: dict[str, int] = {}  # the version of the list last handed to each agent
        self.gossip = Gossip(me, keyring, send, reject, self._keep)
        self.gossip.register(member_list.KIND, self._on_list)
        self.gossip.register(VERSIONS, self._on_versions)
        self.gate = Gate(me, keyring)
        self.service = GossipService(
            self.gossip, self.gate, lambda name: name in self.network.members, self.stored, reject
        )
        for document in self._store.load(keyring) if self._store else ():
            self.gossip.restore(document)
        self.network = file
        self.read_file(file)
        self._first = self.gossip.member_list  # the list at the start is not logged as a change

    @property
    def version(self) -> int:
        """0 until the agent has a signed list. Its own file then says who is a member."""
        return listed.version if (listed := self.gossip.member_list) else 0

    def start(self, on_change: Callable[[], None]) -> None:
        """Once the state folder is locked. `on_change` follows each change of `network`."""
        self._on_change = on_change
        if listed := self.gossip.member_list:
            self._keep(listed)
        self.gossip.replay()
        self._tell_versions()

    def read_file(self, file: Network) -> None:
        """Raises BaygoError, changing nothing."""
        self._base, self._file = list_in(file, self.gossip.keyring) if self._store else None, file
        if not (self._base and self.gossip.submit(self._base)):
            self._merge()
        odd = ", ".join(sorted(file.members.keys() ^ self.network.members.keys())[:10])
        if odd and self._base == self.gossip.member_list:
            why = "only `baygo member`, with the authority's key, changes who is a member"
            log.warning("%s ignores what its file says of %s: %s", self._me, odd, why)

    async def stored(self) -> None:
        if self._store:
            await self._store.stored()

    def problems(self) -> tuple[str, ...]:
        keyring = self.gossip.keyring
        if keyring.lists(Identity(Role.AGENT, self._me), keyring.certificate):
            return ()
        return (
            f"the key of {self._me} is not the one in version {self.version} of the list of "
            "members, so others shut it out: restart it with its new key and certificate",
        )

    def describe(self, report: AgentReport) -> AgentReport:
        """With this agent's software and list, and those that each member last told of."""
        told = {each.origin.agent: each for each in self.gossip.documents(VERSIONS.name)}
        heard = {n: list(_read_versions(told[n])) for n in self.network.members if n in told}
        return replace(report, software=_software(), list_version=self.version, heard=heard)

    async def exchange_lists(self, unlinked: Callable[[], Collection[str]]) -> None:
        """With the neighbours that have no link, and with one other member, drawn at random.

        That one is asked even when all links are up, since every neighbour may have been removed.
        """
        pause, before = _FIRST_PAUSE_SECONDS, set[str]()
        clock = asyncio.get_running_loop().time
        due = clock()
        while True:
            await asyncio.sleep(_FIRST_PAUSE_SECONDS)
            if (apart := set(unlinked())) - before:
                pause, due = _FIRST_PAUSE_SECONDS, 0
            before, members = apart, self.network.members
            if clock() < due or self._me not in members:
                continue
            others = members.keys() - {self._me, *(members[self._me].neighbours or ())}
            drawn = [name for name in others if members[name].address]
            asked = [*apart, *random.sample(drawn, min(len(drawn), 1))]
            await asyncio.gather(*(self._exchange(name, members[name].address) for name in asked))
            due, pause = clock() + pause, min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _exchange(self, name: str, address: str | None) -> None:
        if address is None:
            return
        with suppress(grpc.aio.AioRpcError, Unresolved, InvalidParcel):
            try:
                keyring = self.gossip.keyring
                theirs, newer = await fetch_list(
                    address, name, keyring, self.version, _EXCHANGE_SECONDS
                )
            except grpc.aio.AioRpcError as error:
                if error.code() is not grpc.StatusCode.PERMISSION_DENIED:
                    raise
                # Its list may be older than this agent's key.
                theirs, newer = self._handed.get(name, 0), None
            if newer:
                self.gossip.submit(newer)
            listed, keyring = self.gossip.member_list, self.gossip.keyring
            if listed and theirs < listed.version and not keyring.is_revoked(name):
                async with open_channel(address, name, keyring.for_calling(name)) as channel:
                    self._handed[name] = (await hand_over(channel, (listed,))).version

    def _keep(self, document: Document) -> None:
        if self._store and self._on_change:
            self._store.keep(document)

    def _on_list(self, document: Document) -> None:
        before = self.network
        self._merge()
        if self._on_change is None:
            return
        self._tell_versions()
        if document is not self._first:
            self._log_list(before)
        for problem in self.problems() if self._me in self.network.members else ():
            log.warning(problem)

    def _log_list(self, before: Network) -> None:
        gone = sorted(before.members.keys() - self.network.members.keys())
        new = sorted(self.network.members.keys() - before.members.keys())
        revoked = sorted(map(str, self.gossip.keyring.revoked(self.network.removed)))
        changes = {"new": new, "removed": gone, "without a key": revoked}
        log.info(
            "%s has version %d of the list, with %d members%s",
            self._me,
            self.version,
            len(self.network.members),
            "".join(f"; {what}: {', '.join(who[:10])}" for what, who in changes.items() if who),
        )

    def _merge(self) -> None:
        listed, file, base = self.gossip.member_list, self._file, self._base
        # In plaintext anyone can sign, so a file that is up to date may as well be believed.
        if listed is None or (file.insecure and base == listed):
            self.network = file
        else:
            self.network = MemberList.read(listed).over(
                file, MemberList.read(base) if base else None
            )
        self.gate.trust(self.gossip.keyring)
        if self._on_change:
            self._on_change()

    def _on_versions(self, document: Document) -> None:
        if document.origin.agent == self._me:
            self._tell_versions()  # a neighbour may have brought one from before a loss of state

    def _tell_versions(self) -> None:
        if self._store:
            self.gossip.publish(VERSIONS.name, "", json.dumps([_software(), self.version]).encode())
