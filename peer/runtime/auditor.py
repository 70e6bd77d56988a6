"""Enters one study's releases in the site's audit log, each before it can be sent."""

from __future__ import annotations

import logging
import threading
from typing import Any

from peer.algorithms.rule import Status
from peer.errors import BaygoError
from peer.protocol.jobs import Published
from peer.study.audit import AuditLog
from peer.study.disclosure import kind_of_release
from peer.study.study import Study

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


class Auditor:
    """Its methods block while the log cannot be written, so that nothing leaves unrecorded."""

    def __init__(self, audit: AuditLog, study: Study, **facts: Any) -> None:
        schema, self._audit, self._study = study.schema, audit, study
        named = [*schema.derivation.inputs, *(schema.features or ())]
        self._facts = {"columns": list(dict.fromkeys(named)), **facts}
        self._kind = kind_of_release(study.algorithm.vertical, study.is_exact, study.masked)
        self._written = 0
        self._closed = threading.Event()
        self.problem: str | None = None

    def published(self, published: Published, status: Status) -> None:
        """An exact study logs only its own records: what it relays holds none of its rows."""
        if not self._study.is_exact:
            self.enter(self._kind, status.rows, len(published.summary))
        elif status.written > self._written or published.save_first:
            size, self._written = status.written - self._written, status.written
            self.enter("withdrawal" if status.withdrawn else self._kind, status.rows, size)

    def served(self, neighbour: str, payload: bytes, status: Status) -> None:
        if not self._study.is_exact:
            self.enter(self._kind, status.rows, len(payload), to=neighbour)

    def enter(self, kind: str, rows: int, size: int, **more: Any) -> None:
        facts = {"kind": kind, "rows": rows, "bytes": size, **self._facts, **more}
        while True:
            try:
                self._audit.append("release", self._study.name, **facts)
            except OSError as error:
                problem = f"nothing is sent until the audit log can be written: {error.strerror}"
                if self.problem != problem:
                    log.warning("%s: %s", self._study.name, problem)
                self.problem = problem
                if self._closed.wait(_RETRY_SECONDS):
                    raise BaygoError(problem) from None
            else:
                self.problem = None
                return

    def close(self) -> None:
        self._closed.set()
