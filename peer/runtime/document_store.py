"""The documents that an agent has taken, one file each in its state folder."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from peer.beliefs.parcel import InvalidParcel
from peer.membership.documents import Batch, Document
from peer.membership.signing import Keyring, Revoked
from peer.runtime.worker import Worker
from peer.storage import write_atomically

log = logging.getLogger(__name__)


class DocumentStore:
    """What cannot be read or written is logged and passed over, as neighbours have it too."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer = Worker("documents")

    def load(self, keyring: Keyring) -> Iterator[Document]:
        for path in sorted(self._folder.glob("*.signed")):
            try:
                for document in Batch.decode(path.read_bytes()).documents:
                    with suppress(Revoked):  # it was taken while its key held
                        document.verify(keyring)
                    yield document
            except (OSError, InvalidParcel) as error:
                log.warning("%s is passed over: %s", path, error)

    def keep(self, document: Document) -> None:
        self._writer.submit(lambda: self._write(document))

    async def stored(self) -> None:
        """Waits for all that has been handed to `keep`."""
        await asyncio.wrap_future(self._writer.submit(self._writer.release))

    def _write(self, document: Document) -> None:
        name = sha256(json.dumps(document.key).encode()).hexdigest()[:32]
        path = self._folder / f"{document.kind}-{name}.signed"
        try:
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            write_atomically(path, Batch((document,)).encode())
        except OSError as error:
            log.warning("cannot write %s: %s", path, error.strerror)
