"""What the members' rows add up to: their number, their classes and the scales of the inputs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from hashlib import blake2b

import numpy as np

from peer.algorithms.neural.guarded_rows import GuardedRows, guard_of_sums
from peer.algorithms.seals import RowLog
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Labels, Rows
from peer.errors import BaygoError
from peer.membership.members import Roster
from peer.models.neural.encoding import RowEncoding, Scaler
from peer.models.neural.validation import is_held_out, trained_rows
from peer.totals.guard import ALL, Cell, Guard, Objection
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

    def __init__(self, encoding: RowEncoding, source: GuardedRows, roster: Roster) -> None:
        self.ledger = Ledger(roster, partial(check_statistics, encoding))
        self.source, self.rows = source, source.rows  # in use, unless they are withheld
        self.own = site_statistics(encoding, self.rows)
        self.min_rows = source.floor.rows_needed(1) if source.floor.is_on else 1
        self.withheld: Objection | None = None  # why all its rows wait
        self.sums_guard, self._is_frozen = Guard(), False  # off until the last layer is known
        self._encoding = encoding
        self._whole: int | None = None
        self._key: bytes | None = None  # as in `Reload`
        self._log: RowLog | None = None  # of the rows in use
        self._seal = NO_SEAL
        self._sealed: int | None = None  # the local seal of the rows that `_seal` was made for
        self._judged: tuple[Rows, Objection | None] | None = None  # the site's rows, alone
        self.refresh()

    def reload(self, key: bytes | None) -> None:
        """Before all the site's rows are added again."""
        self._key, self._log = key, None
        self.source.clear()
        self._use(self.source.rows)

    def _use(self, rows: Rows) -> None:
        if rows is not self.rows and (len(rows) or len(self.rows)):
            self.rows, self.own, self._log = rows, site_statistics(self._encoding, rows), None

    def expect_sums(self, width: int, is_frozen: bool) -> None:
        """Of so many features. A trained body's weights tell of rare classes, whatever its sums."""
        self.sums_guard = guard_of_sums(self.source.floor, self._encoding, width)
        self._is_frozen = is_frozen

    def rows_needed(self, directions: int) -> int:
        """For a sum of features in so many directions."""
        guard = guard_of_sums(self.source.floor, self._encoding, directions)
        return guard.rows_needed(1) if guard.is_on else 1

    @property
    def held_out(self) -> np.ndarray:
        """The positions of the site's validation rows."""
        return np.flatnonzero(is_held_out(len(self.rows), self.pooled.rows, self.min_rows))

    def objection_to(
        self, site: str, is_rest: bool = False, directions: int | None = None
    ) -> Objection | None:
        """By the open counts: to the sums of a site's features, or of all the other sites'."""
        guard, pooled = self.sums_guard, self.pooled
        if not guard.is_on:
            return None
        guard = replace(guard, features=min(guard.features, directions or guard.features))
        at = list(self.sizes).index(site)
        if not self._is_frozen:  # some of its sums lack the validation rows
            trained = trained_rows(tuple(self.sizes.values()))
            found = guard.judge({ALL: trained.sum() - trained[at] if is_rest else trained[at]})
            return found and Objection(f"{found} beside the validation rows")
        rows, counts = self.sizes[site], pooled.counts[at]
        if is_rest:
            rows, counts = pooled.rows - rows, pooled.counts.sum(0) - counts
        cells = {Cell(guard.target, True, str(at)): count for at, count in enumerate(counts)}
        return guard.judge({ALL: rows} | cells)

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
        return self.source.has_update and not self.has_withdrawn

    def judge(self, is_ordered: bool) -> None:
        """`is_ordered`: the rows at hand are to replace the record, even if they look the same."""
        if self.has_withdrawn:
            self.source.clear()
        else:
            own = self.sizes.get(self.ledger.roster.me, 0)
            self.source.judge(self.pooled.rows - own, is_ordered)

    def release(self) -> None:
        """Takes the rows that are ready. After a restart, those of the record come first, alone."""
        record, source = self.ledger.own, self.source
        count = len(source.ready)
        if record and not len(source.rows) and 0 < record.rows < count:
            first = site_statistics(self._encoding, source.ready[: record.rows])
            count = record.rows if np.array_equal(first, record.values) else count
        source.take(count)

    def write(self, must_pass_alone: bool) -> None:
        rows = self.source.rows
        if must_pass_alone and not (self._judged and self._judged[0] is rows):
            self._judged = rows, self.sums_guard.objection(rows)
        self.withheld = self._judged[1] if must_pass_alone and self._judged else None
        self._use(rows[:0] if self.withheld else rows)
        if self.source.refusal:
            return
        try:
            record = (_HEADER, self.own, self._current_seal()) if len(self.rows) else ()
            self.ledger.renew(*record)
        except InvalidParcel as error:
            me = self.ledger.roster.me
            raise BaygoError(f"the rows of {me} cannot be summarised: {error}") from error
        self.source.note_record()

    def refresh(self) -> None:
        if self._whole != self.ledger.whole:
            self._whole, self.sizes = self.ledger.whole, self.ledger.rows_by_origin()
            self.pooled = GlobalStatistics.of(self.ledger, self._encoding)
            content = [each.tobytes() for each in self.ledger.groups().values()]
            content.append(ascii([self.sizes, self.pooled.departed]).encode())
            content += self.ledger.seals(list(self.sizes))
            self.subject = int.from_bytes(blake2b(b"".join(content), digest_size=6).digest())

    def pack(self) -> Parcel:
        sealed = Parcel({} if self._sealed is None else {"sealed": self._sealed})
        return self.ledger.pack() | sealed | self.source.pack().under("guard")

    def restored(self, records: Parcel) -> SharedStatistics:
        """A copy with these records, before any row is in use. Raises InvalidParcel."""
        other = SharedStatistics(self._encoding, self.source, self.ledger.roster)
        other.ledger.restore(records)
        in_record = other.ledger.own.rows if other.ledger.own else 0
        other.source = self.source.restored(records.part("guard"), in_record)
        other._use(other.source.rows)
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
