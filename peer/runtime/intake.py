"""What reaches an agent from its own site after it has started: more rows, and withdrawal."""

from __future__ import annotations

import asyncio
import logging
import random
from collections import Counter
from collections.abc import Callable, Mapping
from copy import copy
from pathlib import Path

import numpy as np

from peer.algorithms.rule import Instruction, Withdrawal
from peer.assembly.loading import columns_of
from peer.assembly.plan import check_feed
from peer.assembly.small import check_rows
from peer.config.network import Network
from peer.data.following import GrowingFile
from peer.data.rows import Labels, Rows, Site, concatenate
from peer.data.sensors import sensor_rows
from peer.errors import BaygoError
from peer.runtime.spool import Spool
from peer.storage import write_atomically

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


class Intake:
    """Everything is on disk before it is acknowledged, and is replayed at the next start."""

    def __init__(
        self, network: Network, site: Site, folder: Path, instruct: Callable[[Instruction], None]
    ) -> None:
        self.network = network
        self.left_out = Counter(() if network.follow else site.left_out)
        self.problem: str | None = None
        self.like = site.rows[:0]
        self._agent = site.id
        self._examples = _one_of_each_level(site.rows)
        self._spool = Spool(folder)
        self._withdrawn = folder / "withdrawn"
        self._pause = folder / "pause-feed"
        self._instruct = instruct
        self._storing = asyncio.Lock()
        self._batches = 0
        self._has_run = any(folder.glob("checkpoint-*"))
        self._caught_up = False
        self._file = _followed(network, site.id)

    def replay(self) -> None:
        """Before the first round, so that the first record has every row that the last one had."""
        if not self.network.keeps_evidence:
            return
        if self._withdrawn.exists():
            self._instruct(Withdrawal())
        try:
            self._catch_up()
        except BaygoError:
            # Nobody may be there to mend a line, so an agent that has run before goes on serving
            # its last record, and tries again.
            if not (self._file and self._has_run):
                raise

    def _catch_up(self) -> None:
        """All the earlier rows or none, since a part would be published as a smaller record."""
        rows, left_out, self._batches = self._spool.read(self.like)
        if (file := copy(self._file)) and (first := file.poll()):
            self._take(*first)
        self._take(rows, left_out)
        self._file, self._caught_up = file, True

    async def add(self, batch: str, rows: Rows, left_out: Mapping[str, int]) -> bool:
        """Returns whether the batch is new. Raises BaygoError, having stored nothing."""
        self._require_evidence()
        if self._withdrawn.exists():
            raise BaygoError(f"{self._agent} has withdrawn, and takes no more rows")
        if not self._caught_up:
            raise BaygoError(self.problem or f"{self._agent} has yet to read its own file")
        # Shielded: a caller that gives up must not leave rows stored and yet unused.
        return await asyncio.shield(self._store(batch, rows, left_out))

    async def withdraw(self) -> None:
        self._require_evidence()
        try:
            write_atomically(self._withdrawn, b"")
        except OSError as error:
            raise BaygoError(f"cannot write {self._withdrawn}: {error.strerror}") from None
        self._instruct(Withdrawal())

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self._poll()
                self.problem = None
            except BaygoError as error:
                if self.problem != (problem := f"{self._agent} takes no more rows: {error}"):
                    log.warning(problem)
                self.problem = problem

    async def _poll(self) -> None:
        if self._withdrawn.exists():
            return
        if not self._caught_up:
            self._catch_up()
        if self._file:
            # On a copy, so that rows which are refused are not passed over in silence.
            file = copy(self._file)
            if new := await asyncio.to_thread(file.poll):
                self._take(*new)
            self._file = file
        if self.network.feed and not self._pause.exists():
            await self._feed()

    async def _feed(self) -> None:
        """Demo rows in bursts, at rates that differ from site to site."""
        site = list(self.network.members).index(self._agent)
        rows = sensor_rows(self.network.seed, site, self._batches + 1)
        rate = self.network.feed * (0.25, 1.5, 0.5, 1.75)[site % 4]
        if random.random() < rate * _POLL_SECONDS / len(rows):
            await self.add("", rows, {})

    async def _store(self, batch: str, rows: Rows, left_out: Mapping[str, int]) -> bool:
        async with self._storing:
            self._checked(rows)
            if is_new := await asyncio.to_thread(self._spool.add, batch, rows, left_out):
                self._batches += 1
                self._take(rows, left_out)
        return is_new

    def _take(self, rows: Rows, left_out: Mapping[str, int]) -> None:
        if len(rows):
            self._examples = self._checked(rows)
            self._instruct(rows)
        self.left_out.update(left_out)

    def _checked(self, rows: Rows) -> Rows:
        """Examples of the levels so far and of these rows', which count together towards limits."""
        check_rows(self.network, rows)
        examples = _one_of_each_level(concatenate([self._examples, _one_of_each_level(rows)]))
        check_rows(self.network, examples)
        return examples

    def _require_evidence(self) -> None:
        if not self.network.keeps_evidence or self.network.rounds is not None:
            raise BaygoError(
                "only a small model under the algorithm baygo, with no limit on rounds, takes "
                "more rows or a withdrawal"
            )


def _one_of_each_level(rows: Rows) -> Rows:
    labels = (each for each in (*rows.features.values(), rows.target) if isinstance(each, Labels))
    firsts = {int(at) for each in labels for at in np.unique(each.codes, return_index=True)[1]}
    return rows[np.array(sorted(firsts), dtype=np.intp)]


def _followed(network: Network, agent: str) -> GrowingFile | None:
    check_feed(network)
    own = network.members[agent].data
    if network.follow and network.data and not own:
        raise BaygoError(f"to follow a file, give {agent} its own `data` in the network file")
    return (
        GrowingFile(own[0], columns_of(network.changed(site=None)))
        if network.follow and own
        else None
    )
