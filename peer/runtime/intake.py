"""What reaches an agent from its own site: more rows, other rows, and withdrawal."""

from __future__ import annotations

import asyncio
import json
import logging
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from peer.algorithms.rule import StreamInstruction, Withdrawal
from peer.data.columns import Columns
from peer.data.rows import Rows, Site
from peer.data.sensors import sensor_rows
from peer.data.sources import read_own_rows
from peer.errors import BaygoError
from peer.runtime.row_store import Upload
from peer.runtime.site_rows import Admit, SiteRows
from peer.storage import write_atomically
from peer.study.plan import check_streams
from peer.study.reports import AgentReport
from peer.study.resuming import keep_choices_of_follower
from peer.study.settings import Settings
from peer.study.study import Study

log = logging.getLogger(__name__)

# A stream's rows are logged no more often than this.
_LOG_SECONDS = 60.0
_POLL_SECONDS = 0.25
_REQUEST = "replace-rows.json"


class Intake:
    """Its methods block, and any thread may call them. Those that raise have changed nothing.

    `instruct` returns once the rule has taken the instruction. `key` is for the record's seal.
    """

    def __init__(
        self,
        settings: Settings,
        study: Study,
        site: Site,
        folder: Path,
        instruct: Callable[[StreamInstruction], None],
        has_tombstone: Callable[[], bool],
        key: bytes | None,
        admit: Admit | None = None,
    ) -> None:
        self.study, self.feed = study, settings.streams.feed
        self._number = list(settings.network.members or [site.id]).index(site.id)
        self.like = site.rows[:0]
        self._agent, self._folder = site.id, folder
        self._instruct, self._has_tombstone = instruct, has_tombstone
        followed, check = (
            _followed(settings, study, site.id),
            partial(study.model.check, study.schema),
        )
        self._rows = SiteRows(site, folder, followed, check, instruct, key, admit)
        self._keep_choices = partial(
            keep_choices_of_follower, settings, study, site.codings, folder
        )
        self._withdrawal = folder / "withdrawn"
        self._stall: str | None = None
        self._lock, self._closed = threading.Lock(), False

    @property
    def left_out(self) -> Mapping[str, int]:
        return self._rows.left_out

    @property
    def _withdrawn(self) -> bool:
        return self._has_tombstone() or self._withdrawal.exists()

    def start(self) -> None:
        """Before the first round, so that the first record has every row that the last one had."""
        self._rows.load()
        if self._withdrawal.exists():
            self._instruct(Withdrawal())
        self.poll()
        # Nobody may be there to mend a line, so an agent that has run before goes on serving.
        if self._stall and not any(self._folder.glob("checkpoint-*")):
            raise BaygoError(self._stall)
        if self._stall:
            self._rows.load(whole=False)
        if self._rows.cursor.layout:
            with suppress(OSError):  # on a full disk the next start tries again
                self._keep_choices()

    def close(self) -> None:
        """Waits for what is being stored."""
        self._closed = True
        with self._lock:
            pass

    def describe(self, report: AgentReport) -> None:
        """Adds to the report what it knows of rows that do not count."""
        rows, problems = self._rows, []
        if not self._has_tombstone():
            stall = self._stall and f"{self._agent} takes no more rows: {self._stall}"
            missed = rows.cursor.problem and f"at {self._agent}, {rows.cursor.problem}"
            problems, report.stalled = [stall, rows.conflict, missed], bool(stall)
            report.notes += tuple(filter(None, [rows.cursor.note]))
        elif rows.batch_rows and not self._withdrawal.exists():
            problems = [
                f"the {rows.batch_rows:,} rows sent to {self._agent} will never be used, as it had "
                "withdrawn. Send them to a new member; `baygo withdraw` clears this"
            ]
        report.problems += tuple(filter(None, problems))

    def upload(self) -> Upload:
        self._require_member()
        return Upload(self._folder, self.like)

    def add_upload(self, batch: str, upload: Upload) -> int | None:
        """Returns how many rows were new, once they are on disk, or None for a repeated batch."""
        self.require_whole(upload.left_out.total())
        with self._changing():
            stored = self._rows.add(batch, upload)
        told = self._agent, upload.fingerprint.rows, self.study.name, stored or 0
        log.info("%s was sent %d rows for the study %s, of which %d were new", *told)
        return stored

    def require_whole(self, unused: int) -> None:
        """A batch may also be sent to another study, whose update would differ by these rows."""
        study = self.study
        if not (study.submission and study.guard.is_on) or study.is_stream:
            return
        if 0 < unused < study.guard.rows_needed(1 + len(study.guard.named(self.like))):
            raise BaygoError(
                f"the study {study.name} cannot use {unused:,} of these rows, and its sums less "
                "those of a study that can would show them. Take the rows with a missing value, "
                "or that fail its filter, out of the batch for every study"
            )

    def add(self, batch: str, rows: Rows, left_out: Mapping[str, int]) -> int | None:
        with self.upload() as upload:
            upload.add(rows, left_out)
            return self.add_upload(batch, upload)

    def replace(self, upload: Upload | None) -> int:
        """Makes the upload, or else the rows at hand, the record. Returns how many they are."""
        with self._changing():
            self._replace(upload)
        self.poll()
        told = self._agent, self._rows.count, self.study.name
        log.info("%s has made %d rows its record in the study %s", *told)
        return self._rows.count

    def withdraw(self) -> None:
        self._require_evidence()
        with self._lock:
            try:
                write_atomically(self._withdrawal, b"")
            except OSError as error:
                raise BaygoError(f"cannot write {self._withdrawal}: {error.strerror}") from None
            self._instruct(Withdrawal())
        log.info("%s has withdrawn from the study %s", self._agent, self.study.name)

    def poll(self) -> None:
        """Takes what has been written to the followed file or the state folder."""
        try:
            while self._step():
                pass
            self._stall = None
        except BaygoError as error:
            if self._stall != str(error):
                log.warning("%s takes no more rows: %s", self._agent, error)
            self._stall = str(error)

    async def run(self) -> None:
        logged, clock = None, asyncio.get_running_loop().time
        due = clock()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await asyncio.to_thread(self.poll)
            if clock() >= due and logged != (logged := self._rows.count):
                log.info("%s has %d rows for the study %s", self._agent, logged, self.study.name)
                due = clock() + _LOG_SECONDS

    def _step(self) -> bool:
        with self._lock:
            if self._closed or self._withdrawn:
                return False
            self._rows.refresh()
            if (request := self._folder / _REQUEST).exists():
                self._obey(request)
            if self.feed and not (self._folder / "pause-feed").exists():
                self._feed()
            return self._rows.follow()

    def _obey(self, request: Path) -> None:
        try:
            source, reading = json.loads(request.read_bytes())
            with self.upload() as upload:
                if source:
                    columns = self.study.schema.columns.for_another_table(**reading)
                    upload.add(*read_own_rows(source, columns, self._agent))
                self._replace(upload if source else None)
            request.unlink()
        except (OSError, ValueError, TypeError, BaygoError) as error:
            raise BaygoError(f"its rows cannot be replaced as {request} asks: {error}") from None

    def _replace(self, upload: Upload | None) -> None:
        if upload is None:
            self._rows.keep_present()
        elif upload.parts:
            self._rows.replace_by(upload)
        else:
            raise BaygoError(f"the table has no usable rows of {self._agent}: nothing is replaced")

    def _feed(self) -> None:
        """Demo rows in bursts, at rates that differ from site to site."""
        rows = sensor_rows(self.study.seed, self._number, self._rows.batches + 1)
        rate = self.feed * (0.25, 1.5, 0.5, 1.75)[self._number % 4]
        if random.random() < rate * _POLL_SECONDS / len(rows):
            with self.upload() as upload:
                upload.add(rows, {})
                self._rows.add("", upload)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            self._require_member()
            if self._closed:
                raise BaygoError(f"{self._agent} has stopped")
            yield

    def _require_member(self) -> None:
        self._require_evidence()
        if self.like.store is not None:
            raise BaygoError("add to the site's folder or data set, and start its agent again")
        if self._withdrawn:
            raise BaygoError(f"{self._agent} has withdrawn, and takes no more rows")

    def _require_evidence(self) -> None:
        if not self.study.takes_rows or self.study.rounds is not None:
            raise BaygoError(
                "only the algorithm baygo, with no limit on rounds, takes more rows or a withdrawal"
            )


def request_replacement(folder: Path, source: str | None, reading: Mapping[str, Any]) -> None:
    """For an agent that cannot be called: it finds this in its state folder when it runs."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The agent may run as another user.
    write_atomically(folder / _REQUEST, json.dumps([source, reading]).encode(), mode=0o644)


def _followed(settings: Settings, study: Study, agent: str) -> tuple[str, Columns] | None:
    check_streams(settings)
    if not settings.streams.follow:
        return None
    if not (own := settings.network.members[agent].data) and settings.sites.data:
        raise BaygoError(f"to follow a file, give {agent} its own `data` in the network file")
    return (own[0], study.schema.columns) if own else None
