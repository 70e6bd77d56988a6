"""A site's own rows on their way into its model, and whether any that it once had are lost."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from threading import Event

from peer.algorithms.rule import Appended, Reload
from peer.algorithms.seals import AT_LEAST, EXACTLY, RowLog, Seal
from peer.data.rows import Rows, concatenate
from peer.models.evidence import EvidenceModel
from peer.totals.guard import LOWER_THE_FLOOR, PADDING, Guard
from peer.totals.guard_differences import Tally
from peer.totals.guard_updates import ReleaseHistory, Updates

# A long backlog goes into the model in blocks, so that it is never in memory as a whole.
_BLOCK_ROWS = 100_000


class OwnRows:
    """Until a `Reload` gives a key there are no seals: the rows at hand are taken to be all."""

    def __init__(
        self,
        make_model: Callable[[], EvidenceModel],
        rows: Rows,
        guard: Guard,
        masked: bool = False,
    ) -> None:
        self.log: RowLog | None = None
        self.owed: list[Seal] = []  # of rows that the site once had and has yet to show again
        self.replacing: Event | None = None  # pending `replace-rows`, which cancels what is owed
        # A record that has yet to arrive may seal any prefix of the file, so the log stays whole.
        self.may_be_asked = True
        self.published = ReleaseHistory()
        self._make_model, self._like = make_model, rows[:0]
        self._guard, self._masked = guard, masked
        self._restored: list[Seal] = []
        self._whole, self._key = True, b""
        self._clear()
        self.add(rows)

    def _clear(self) -> None:
        self.model = self._make_model()
        self.guard = Updates(self._guard, self._like, self.published, self._masked)
        self._judged = False
        self._queue: deque[Rows] = deque()
        self._queued, self._checked = 0, False

    @property
    def waiting(self) -> int:
        return self._queued + len(self.guard.waiting)

    @property
    def left_out(self) -> dict[str, int]:
        unpublished = self.guard.released - self.published.rows if self.guard.refusal else 0
        counts = {"min_rows": max(self.waiting + unpublished, 0), PADDING: self.guard.padded}
        return {} if self.owed else {why: count for why, count in counts.items() if count}

    def explain(self, site: str, rows: int, spent: bool) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Notes, and problems. `spent` says that the record of so many rows needs a refresh."""
        guard, notes, problems = self.guard, [], []
        if guard.refusal and self._may_differ:
            problems.append(
                f"{site} keeps its record of {rows:,} rows, as the rows at hand cannot replace it: "
                f"{guard.refusal}. Send more rows, withdraw, or {LOWER_THE_FLOOR}"
            )
        elif objection := guard.objection or guard.refusal:
            notes.append(f"rows wait at {site} for an update that gives none away: {objection}")
        notes += guard.notes_on_padding(site)
        if spent:
            # On a stream this mends itself, since each update allows further expansions.
            (notes if self._guard.is_stream or guard.objection else problems).append(
                f"the fit is approximate: the {rows:,} rows of {site} are too few to be expanded "
                f"at another point. Add rows, use fewer columns, or {LOWER_THE_FLOOR}"
            )
        return tuple(notes), tuple(problems)

    def restore(self, seals: list[Seal], published: ReleaseHistory) -> None:
        """What a checkpoint says that the site had. The next `reload` must bring those rows."""
        self._restored, self.may_be_asked, self.published = seals, False, published
        self.guard = Updates(self._guard, self._like, published, self._masked)

    def reload(self, reload: Reload) -> None:
        self.owed = [] if reload.key is None else self.seals()
        self._restored, self._key = [], reload.key or b""
        self.log = None if reload.key is None else RowLog(reload.key)
        self._whole, self.replacing = reload.whole, reload.replacing
        self._clear()
        for rows in reload.rows:
            self.add(rows)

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
        if self._queued >= 2 * _BLOCK_ROWS and not self._may_differ:
            self._dequeue(keeping=_BLOCK_ROWS)
            self._use(self.guard.release())

    def owe(self, public_seal: tuple[int, int], rows: int) -> None:
        """Notes a record of this site that came from the network."""
        if self.log:
            self.owed.append(self.log.opened(public_seal, rows))
            self._checked = False
            if not self.log.covers(self.owed[-1]):
                self.published.note(Tally.of_count(rows))
        self.published.note_count(rows)
        self._judged = False

    def release(self, others: Callable[[], int], unguarded: bool = False) -> bool:
        """Gives the model the rows that may be used now. Returns whether there were any.

        `others` counts the other sites' rows. `unguarded` is for a first total under masks.
        """
        if self.log and not self._checked:
            self.owed = [self._stricter(seal) for seal in self.owed if not self.log.covers(seal)]
            self._checked = True
        if self.replacing:
            self.owed = []
        if self.owed or (self._judged and not self._queue):
            return False
        self._dequeue(keeping=0)
        if self._may_differ and not unguarded:
            rows = self.guard.replace(self._key, others(), ordered=self.replacing is not None)
        else:
            rows = self.guard.release(unguarded)
        # A replacement that was refused may become affordable as other sites' rows arrive.
        self._judged = not (self.guard.refusal and self._may_differ)
        return self._use(rows)

    def note_record(self, is_new: bool) -> None:
        """Once the site's record is of the rows released. `is_new` if its values have changed."""
        if self._guard.is_on:
            self.published.expansions += is_new and self.published.rows > 0
            self.published.note(self.guard.tally)

    def seals(self) -> list[Seal]:
        """What the site must have after a restart."""
        if self.log is None:
            return self._restored
        # While rows are lost the file may be a wrong one, so only the batches are asked for.
        return list(dict.fromkeys([*self.owed, self.log.local_seal(with_file=not self.owed)]))

    def _stricter(self, seal: Seal) -> Seal:
        """Once a site has been seen to be short of rows, other rows must not make up the count."""
        return seal._replace(tag=EXACTLY) if seal.tag == AT_LEAST and self._whole else seal

    @property
    def _may_differ(self) -> bool:
        """Whether rows of the last record may be gone, with no seal to stop the next one."""
        unsealed = self.replacing is not None or self.log is None
        return unsealed and self._guard.is_on and self.published.rows > self.guard.released == 0

    def _dequeue(self, keeping: int) -> None:
        block = []
        while self._queue and self._queued - len(self._queue[0]) >= keeping:
            block.append(self._queue.popleft())
            self._queued -= len(block[-1])
        if block:
            self.guard.add(concatenate(block))

    def _use(self, rows: Rows) -> bool:
        if len(rows):
            self.model.add(rows)
        return len(rows) > 0
