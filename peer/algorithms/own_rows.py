"""A site's own rows on their way into its model, and whether any that it once had are lost."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from threading import Event

from peer.algorithms.rule import Appended, Reload
from peer.algorithms.seals import AT_LEAST, EXACTLY, RowLog, Seal
from peer.algorithms.small_cells import SmallCellGuard
from peer.data.rows import Rows, concatenate
from peer.models.evidence import EvidenceModel

# A long backlog goes into the model in blocks, so that it is never in memory as a whole.
_BLOCK_ROWS = 100_000


class OwnRows:
    """Until a `Reload` gives a key there are no seals: the rows at hand are taken to be all."""

    def __init__(self, make_model: Callable[[], EvidenceModel], rows: Rows, min_rows: int) -> None:
        self.log: RowLog | None = None
        self.owed: list[Seal] = []  # of rows that the site once had and has yet to show again
        self.replacing: Event | None = None  # nothing is owed until this is set
        self.may_be_asked = True  # for any prefix of its file, by a record that has yet to come
        self._make_model, self._like, self._min_rows = make_model, rows[:0], min_rows
        self._restored: list[Seal] = []
        self._whole = True
        self._clear()
        self.add(rows)

    def _clear(self) -> None:
        self.model, self.guard = self._make_model(), SmallCellGuard(self._like, self._min_rows)
        self._queue: deque[Rows] = deque()
        self._queued, self._checked = 0, False

    @property
    def waiting(self) -> int:
        return self._queued + len(self.guard.waiting)

    def restore(self, seals: list[Seal]) -> None:
        """What a checkpoint says that the site had. The next `reload` must bring those rows."""
        self._restored, self.may_be_asked = seals, False

    def reload(self, reload: Reload) -> None:
        self.owed = [] if reload.key is None else self.seals()
        self._restored = []
        self.log = None if reload.key is None else RowLog(reload.key)
        self._whole = reload.whole
        self._clear()
        for rows in reload.rows:
            self.add(rows)
        self.replacing = reload.replacing

    def add(self, arrived: Rows | Appended) -> None:
        rows = arrived.rows if isinstance(arrived, Appended) else arrived
        if not len(rows):
            return
        if self.log:
            (self.log.append if isinstance(arrived, Appended) else self.log.add_batch)(rows)
            if not self.may_be_asked:
                self.log.trim(self.owed)
        self._queue.append(rows)
        self._queued, self._checked = self._queued + len(rows), False
        if self._queued >= 2 * _BLOCK_ROWS:
            self._release(0, keeping=_BLOCK_ROWS)

    def owe(self, public_seal: tuple[int, int], rows: int) -> None:
        """Notes a record of this site that came from the network."""
        if self.log:
            self.owed.append(self.log.opened(public_seal, rows))
            self._checked = False

    def release(self, published: int) -> bool:
        """Gives the model the rows that may be used now. Returns whether there were any."""
        if self.log and not self._checked:
            self.owed = [self._stricter(seal) for seal in self.owed if not self.log.covers(seal)]
            self._checked = True
        if self.replacing:
            self.owed = []
        return not self.owed and self._release(published, keeping=0)

    def seals(self) -> list[Seal]:
        """What the site must have after a restart."""
        if self.log is None:
            return self._restored
        # While rows are lost the file may be a wrong one, so only the batches are asked for.
        return list(dict.fromkeys([*self.owed, self.log.local_seal(with_file=not self.owed)]))

    def _stricter(self, seal: Seal) -> Seal:
        """Once a site has been seen to be short of rows, other rows must not make up the count."""
        return seal._replace(tag=EXACTLY) if seal.tag == AT_LEAST and self._whole else seal

    def _release(self, published: int, keeping: int) -> bool:
        block = []
        while self._queue and self._queued - len(self._queue[0]) >= keeping:
            block.append(self._queue.popleft())
            self._queued -= len(block[-1])
        if block:
            self.guard.add(concatenate(block))
        if (rows := self.guard.release(published)) is not None:
            self.model.add(rows)
        return rows is not None
