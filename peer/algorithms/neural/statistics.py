"""What the members' rows add up to: their number, their classes and the scales of the inputs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from hashlib import blake2b

import numpy as np

from peer.algorithms.seals import RowLog
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Labels, Rows, concatenate
from peer.errors import BaygoError
from peer.membership.members import Roster
from peer.models.neural.encoding import RowEncoding, Scaler
from peer.totals.ledger import NO_SEAL, Ledger
from peer.totals.moments import pooled_moments

_HEADER = "tally"  # as checkpoints store it
# A site lacks a class if it has less than this share of the rows that an even split would give it.
_LACKING = 0.05
# The logit adjustment stays whole if the average row's site lacks this share of the classes.
_WIDE_GAPS = 0.15
# Two classes are isolated if less than this share of their rows are held at the same sites.
_LEAST_OVERLAP = 0.005


def site_statistics(encoding: RowEncoding, rows: Rows) -> np.ndarray:
    """A site's record: its rows, the rows of each class, then the means and the variances."""
    counts = np.zeros(len(encoding.classes))
    if isinstance(rows.target, Labels):
        counts += np.bincount(rows.target.positions(encoding.classes), minlength=len(counts))
    return np.concatenate([[len(rows)], counts, *encoding.moments(rows)])


def check_statistics(encoding: RowEncoding, header: str, values: np.ndarray) -> None:
    classes = len(encoding.classes)
    if header != _HEADER or values.shape[1] != 1 + classes + 2 * encoding.scales:
        raise InvalidParcel("a record does not hold statistics of this model's rows")
    counts, variances = values[:, 1 : 1 + classes], values[:, -encoding.scales :]
    if (values[:, 0] < 1).any() or (counts < 0).any() or (variances < 0).any():
        raise InvalidParcel("a record has no rows, or a negative count or variance")


class SharedStatistics:
    """A site's rows, its record of those in use, and what the records of all add up to.

    `subject` is a hash of the records' contents, so it is equal where agents learn the same rows.
    It covers their seals, since other rows may have the same statistics, as when labels are mended.
    """

    def __init__(self, encoding: RowEncoding, rows: Rows, roster: Roster, min_rows: int) -> None:
        self.ledger = Ledger(roster, partial(check_statistics, encoding))
        self.rows = rows[:0]  # in use
        self.own = site_statistics(encoding, self.rows)
        self.waiting = 0
        self._encoding, self.min_rows = encoding, min_rows
        self._batches: list[Rows] = []
        self._whole: int | None = None
        self._key: bytes | None = None  # as in `Reload`
        self._log: RowLog | None = None  # of the rows in use
        self._seal = NO_SEAL
        self._sealed: int | None = None  # the local seal of the rows that `_seal` was made for
        self.add(rows)
        self.refresh()

    def add(self, rows: Rows) -> None:
        self._batches += [rows] if len(rows) else []
        self.waiting += len(rows)

    def clear(self) -> None:
        self._use(self.rows[:0] if len(self.rows) else self.rows)
        self._batches, self.waiting = [], 0

    def reload(self, key: bytes | None) -> None:
        """Before all the site's rows are added again."""
        self._key = key
        self.clear()

    def _use(self, rows: Rows) -> None:
        self.rows, self.own, self._log = rows, site_statistics(self._encoding, rows), None

    def _current_seal(self) -> tuple[int, int]:
        """The same rows keep theirs under a new key, and those of format 1 go on without one."""
        if self._key is not None and self._log is None:
            self._log = log = RowLog(self._key)
            log.add_batch(self.rows)
            own, before, self._sealed = self.ledger.own, self._sealed, log.local_seal().tag
            is_unsealed = own and own.seal == NO_SEAL and np.array_equal(own.values, self.own)
            if before != self._sealed and not (before is None and is_unsealed):
                self._seal = log.public_seal()
        return self._seal

    @property
    def leader(self) -> str | None:
        """The site with the most rows, whose body all adopt."""
        return max(self.sizes, key=self.sizes.__getitem__, default=None)

    @property
    def has_withdrawn(self) -> bool:
        return self.ledger.own is not None and self.ledger.own.is_tombstone

    @property
    def has_update(self) -> bool:
        return self.waiting >= self.min_rows and not self.has_withdrawn

    def release(self) -> None:
        """Uses the rows that wait. After a restart, those of the record come first, alone."""
        record, batches = self.ledger.own, [self.rows] * bool(len(self.rows)) + self._batches
        rows = batches[0] if len(batches) == 1 else concatenate(batches)
        if record and not len(self.rows) and 0 < record.rows < len(rows):
            self._use(rows[: record.rows])
            if np.array_equal(self.own, record.values):
                self._batches, self.waiting = [rows[record.rows :]], len(rows) - record.rows
                return
        self._use(rows)
        self._batches, self.waiting = [], 0

    def write(self) -> None:
        if self.has_withdrawn:
            self.clear()
        try:
            record = (_HEADER, self.own, self._current_seal()) if len(self.rows) else ()
            self.ledger.renew(*record)
        except InvalidParcel as error:
            me = self.ledger.roster.me
            raise BaygoError(f"the rows of {me} cannot be summarised: {error}") from error

    def refresh(self) -> None:
        if self._whole != self.ledger.whole:
            self._whole, self.sizes = self.ledger.whole, self.ledger.rows_by_origin()
            self.pooled = GlobalStatistics.of(self.ledger, self._encoding)
            content = [each.tobytes() for each in self.ledger.groups().values()]
            content.append(ascii([self.sizes, self.pooled.departed]).encode())
            content += self.ledger.seals(list(self.sizes))
            self.subject = int.from_bytes(blake2b(b"".join(content), digest_size=6).digest())

    def pack(self) -> Parcel:
        return self.ledger.pack() | Parcel({} if self._sealed is None else {"sealed": self._sealed})

    def restored(self, records: Parcel) -> SharedStatistics:
        """A copy with these records, before any row is in use. Raises InvalidParcel."""
        other = SharedStatistics(self._encoding, self.rows, self.ledger.roster, self.min_rows)
        other._batches, other.waiting = list(self._batches), self.waiting
        other.ledger.restore(records)
        other._key, other._seal = self._key, other.ledger.own.seal if other.ledger.own else NO_SEAL
        other._sealed = records.fact("sealed", int) if "sealed" in records.facts else None
        other.refresh()
        return other


@dataclass(frozen=True)
class GlobalStatistics:
    """`departed` holds the members whose rows must have no part in the posterior."""

    rows: int
    largest: int
    shares: np.ndarray  # of the classes
    counts: np.ndarray  # rows by site and class
    scaler: Scaler
    departed: tuple[str, ...]

    @classmethod
    def of(cls, ledger: Ledger, encoding: RowEncoding) -> GlobalStatistics:
        classes = len(encoding.classes)
        values = ledger.groups().get(_HEADER, np.zeros((1, 1 + classes + 2 * encoding.scales)))
        rows, counts, means, variances = np.split(
            values, np.cumsum([1, classes, encoding.scales]), axis=1
        )
        # Members not heard from yet are taken to be of average size, with even classes.
        expected = counts.sum(0) + (len(ledger.missing) * rows.mean() + 1) / max(classes, 1)
        shares = expected / expected.sum()
        return cls(
            rows=int(rows.sum()),
            largest=int(rows.max()),
            shares=shares,
            counts=counts,
            scaler=encoding.scaled(*pooled_moments(rows[:, 0], means, variances)),
            departed=ledger.departed,
        )

    def logit_adjustment(self, own: np.ndarray, progress: float) -> np.ndarray:
        """What a site with the statistics `own` adds to its logits in training.

        It is the log of each class's local share over its global share, which gives the right
        likelihood under label shift. Under covariate shift it is a bias, so it fades out by
        half-way, unless sites lack classes.
        """
        if not len(self.shares) or self._has_isolated_classes(own):
            return np.zeros_like(self.shares)
        # Half a row a class keeps the logs finite.
        classes = len(self.shares)
        local = (own[1 : 1 + classes] + self.shares * classes / 2) / (own[0] + classes / 2)
        # Where a class has only a few rows, to have none of them is no sign of label shift.
        lacking = self.counts + 1 < _LACKING * self.counts.sum(1, keepdims=True) * self.shares
        gaps = self.counts.sum(1) @ lacking @ self.shares / max(self.rows, 1)
        strength = min(1, max(1 - 2 * progress, gaps / _WIDE_GAPS))
        return np.asarray(strength * np.log(local / self.shares))

    def _has_isolated_classes(self, own: np.ndarray) -> bool:
        """Whether the site lacks classes, and no other holds those together with the site's own.

        With the adjustment it need not tell its classes from those, so nobody would learn to.
        """
        local = own[1 : 1 + len(self.shares)] / max(own[0], 1)
        lacked = self.shares @ (local < _LACKING * self.shares)
        holdings = self.counts / np.maximum(self.counts.sum(0), 1)
        overlap = np.minimum(holdings, (holdings @ local)[:, None]).sum(0)
        return bool(self.shares @ (overlap < _LEAST_OVERLAP) > 0.9 * lacked > 0)
