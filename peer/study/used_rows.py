"""Which rows a site's studies have used, so that no two differ by few enough to show them.

The file holds counts and keyed hashes: no value, and no name of a column or a level.
"""

from __future__ import annotations

import fcntl
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from itertools import takewhile
from pathlib import Path

import numpy as np

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.data.rows import Rows, Site, concatenate
from peer.errors import BaygoError, Declined
from peer.storage import read_parcel, write_parcel
from peer.study import batches
from peer.study.keyed_rows import BATCH, FILE, REPLACEMENT, KeyedRows, Use
from peer.study.sketches import BUCKETS
from peer.study.study import Study
from peer.totals.guard import LOWER_THE_FLOOR, PADDING
from peer.totals.guard_differences import MOST_PADDING, Tally, padding


class UsedRows:
    """Agents of several networks may share a `folder`. `agent` then tells them apart."""

    def __init__(self, folder: Path, agent: str = "") -> None:
        self._path, self._agent = folder / "used-rows.safetensors", agent

    def closeness(self, study: Study, site: Site, data_set: str) -> dict[str, bool]:
        """For the digest of each earlier study, whether the site's difference from it is unsafe."""
        try:
            key, uses = self._read()
        except (OSError, InvalidParcel):
            return {}  # `admit` says what is wrong
        if not (study.guard.is_on and uses and len(site.rows)):
            return {}
        keyed, found = KeyedRows(study, site.rows, key), dict[str, bool]()
        uses = [each for each in uses if each.data_set == data_set and not each.follows]
        for each in (*(each for each in uses if each.came != BATCH), *batches.formed(uses)):
            is_close = found.get(each.digest) or keyed.closeness(each)(np.arange(0))
            found[each.digest] = bool(is_close)
        return found

    def was_small(self, study: Study, site: Site, data_set: str) -> bool:
        """Whether the site must still hide rows that only masks let count. Raises Declined."""
        try:
            key, uses = self._read()
        except (OSError, InvalidParcel):
            return False  # `admit` says what is wrong
        # A network has no digest until the sites have agreed on its levels and classes.
        owner = self._names(study)[1] if study.is_exact else None
        uses = [e for e in uses if e.masked and e.data_set == data_set and e.owner != owner]
        if not (study.guard.is_on and uses and len(site.rows)):
            return False
        exposed = next(filter(KeyedRows(study, site.rows, key).would_expose, uses), None)
        if exposed and not study.masked:
            raise Declined(
                f"{site.id} declines: open sums, beside the total of {exposed.study}, would show "
                f"the few rows that it had then. Use masks, or {LOWER_THE_FLOOR}"
            )
        return exposed is not None

    def admit(
        self,
        study: Study,
        site: Site,
        data_set: str = "",
        sharers: Mapping[str, int] | None = None,
        follows: bool = False,
    ) -> Site:
        """The site, less any padding, once that is on disk. Raises Declined.

        `sharers` counts the sites that hide a difference together with this one, by the earlier
        study's digest. A study that `follows` a file has sums of ever other lengths, beside which
        no other study's is safe.
        """
        if not study.guard.is_on or not (follows or len(site.rows)):
            return site
        site = replace(site, was_small=self.was_small(study, site, data_set))
        with self._locked():
            out, spent, beside = self._padding(study, site, data_set, sharers or {}, follows)
        site = replace(site, spent=spent, padded_beside=beside)
        if not len(out):
            return site
        rows = site.rows[np.delete(np.arange(len(site.rows)), out)]
        return replace(site, rows=rows, left_out={**site.left_out, PADDING: len(out)})

    def admit_batch(
        self, study: Study, data_set: str, parts: Callable[[], Iterator[Rows]], replaces: bool
    ) -> None:
        """Remembers rows that are sent to a running study. Raises BaygoError, having not."""
        if not study.guard.is_on or next(parts(), None) is None:
            return
        (name, owner), guard = self._names(study), study.guard
        with self._locked():
            key, uses = self._read()
            new = []
            for part in parts():
                keyed, none = KeyedRows(study, part, key), np.arange(0)
                known = keyed.sources, keyed.gaps(none), keyed.values(np.arange(len(part)))
                hashes = np.sort(keyed.hashes(keyed.whole.hashed))
                new.append(Use(name, owner, data_set, keyed.whole, hashes, none, *known))
            own = [each for each in uses if each.owner == owner]
            # Rows that cannot pass wait for the next batch, and make one update with it.
            if not replaces and own and own[-1].came == BATCH and guard.judge(own[-1].tally.counts):
                new.insert(0, own.pop())
            use = replace(reduce(batches.joined, new), came=REPLACEMENT if replaces else BATCH)
            rest = [each for each in uses if each.owner != owner]
            others = [
                each
                for each in rest
                if each.data_set == data_set and keyed.columns.keys() & {*each.tally.hashed}
            ]
            # Under masks nothing waits before the first total.
            if others and (replaces or study.masked or not guard.judge(use.tally.counts)):
                rows = KeyedRows(study, concatenate([*parts()]), key)
                if close := (
                    batches.close_to_replacement(guard, rows, own, others)
                    if replaces
                    else batches.close_to_batch(guard, rows, [*own, use], others)
                ):
                    raise BaygoError(
                        f"with these rows the study {study.name} would differ so little from "
                        f"{close.study} that the difference would show a row. Send every study the "
                        "same batches, each large enough to pass the guard alone"
                    )
            own = batches.shortened([*own, use], kinds=keyed.values(none))
            # A study keeps its place, as the expansions of those before it count against it.
            at = next((at for at, each in enumerate(uses) if each.owner == owner), len(uses))
            self._write(key, [*rest[:at], *own, *rest[at:]])

    def _names(self, study: Study) -> tuple[str, str]:
        """A `Use`'s study and owner."""
        name = f"the study {study.name}" + (f" at {self._agent}" if self._agent else "")
        return name, f"{study.digest} {self._agent}"

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._path.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        except OSError as error:
            folder = self._path.parent
            raise BaygoError(f"cannot keep state in {folder}: {error.strerror}") from None
        except InvalidParcel as error:
            raise BaygoError(
                f"{self._path} is damaged: {error}. Restore it; without it, the guard cannot "
                "compare a study with earlier ones"
            ) from None

    def _padding(
        self, study: Study, site: Site, data_set: str, sharers: Mapping[str, int], follows: bool
    ) -> tuple[np.ndarray, int, str]:
        """With the rows that earlier studies' expansions have used up, and the closest study."""
        key, uses = self._read()
        (name, owner), guard, rows, beside = self._names(study), study.guard, site.rows, ""
        own = [each for each in uses if each.owner == owner and each.came == FILE]
        earlier, out, start = [u for u in uses if u.data_set == data_set], np.arange(0), 0
        for each in earlier:
            if each.study != name and (follows or each.follows):
                raise Declined(
                    f"{site.id} declines: {each.study} has used this data set, and a followed file "
                    "can serve one study only, since their differences would show single rows. "
                    f"Use another data set, or {LOWER_THE_FLOOR}"
                )
        if follows:
            if not any(each.follows for each in earlier):
                use = Use(name, owner, data_set, Tally.of_count(0), out.astype(np.uint64), out)
                self._write(key, [*uses, use])
            return out, 0, beside
        earlier, own = ([each for each in some if not each.follows] for some in (earlier, own))
        sent = batches.formed([each for each in earlier if each.owner != owner])
        earlier = [each for each in earlier if each.came == FILE] + sent
        features = study.model.frozen_features(study.schema, study.seed) if study.takes_rows else 0
        keyed = KeyedRows(study, rows, key, features)
        points = study.model.expansions * study.is_exact
        before = list(takewhile(lambda each: each.owner != owner, earlier))
        spent = keyed.spent_by(before) if points else 0
        is_judged = spent and not (own or study.masked)
        if short := is_judged and replace(guard, spent=spent).objection(rows, points):
            raise Declined(
                f"{site.id} declines: earlier studies have expanded the same rows, and each "
                f"expansion gives more equations about them, so {short}. Use fewer columns or "
                f"masks, or {LOWER_THE_FLOOR}"
            )
        if own and study.takes_rows:
            # The guard on updates answers for its own changes. Only appended rows can be padding.
            out, start = own[-1].padded, own[-1].tally.rows + len(own[-1].padded)
            earlier, beside = [each for each in earlier if each.owner != owner], own[-1].beside
            if len(rows) <= start:
                return np.asarray(out[out < len(rows)]), spent, beside
        sharers = {} if start else sharers
        checks = [(each, keyed.closeness(each, sharers.get(each.digest, 0))) for each in earlier]

        def closest(more: np.ndarray) -> Use | None:
            without = np.concatenate([out, start + more])
            return next((each for each, objection in checks if objection(without)), None)

        if close := closest(np.arange(0)):
            # Under masks the total of the padding is judged later, against the study's rows.
            share, alone = 0.5 if study.masked else MOST_PADDING, not (study.masked or start)
            most = int(share * len(rows))
            # A sharer's part is never seen alone, so has no leverage.
            judge = replace(guard, cross_products=False) if close.digest in sharers else guard
            if (more := padding(judge, rows[start:], closest, key, most, alone)) is None:
                raise Declined(
                    f"{site.id} declines: its rows differ so little from those of {close.study} "
                    "that the difference would show them, and to hide it would cost over "
                    f"{share:.0%} of its rows. Leave out a column with missing values, a filter "
                    f"or a recoding that only one of the two has, or {LOWER_THE_FLOOR}"
                )
            out, beside = np.concatenate([out, start + more]), close.study
        tally, kept = keyed.whole.plus(keyed.tally(out), -1), np.delete(np.arange(len(rows)), out)
        if not any(not any(tally.difference(each.tally).values()) for each in own):
            hashes = np.sort(keyed.hashes(tally.hashed)[kept])
            known = keyed.sources, keyed.gaps(out), keyed.values(kept)
            sketched = tuple(cell.column for cell, _ in keyed.sketches)
            found = np.array([each for _, each in keyed.sketches], np.uint32).reshape(-1, BUCKETS)
            use = Use(name, owner, data_set, tally, hashes, out, *known, sketched, found, points)
            use = replace(use, beside=beside, masked=study.masked, features=features)
            self._write(key, [*uses, use])
        return out, spent, beside

    def _read(self) -> tuple[bytes, list[Use]]:
        if not self._path.exists():
            return secrets.token_bytes(32), []
        stored = read_parcel(self._path)
        uses = [Use.unpack(stored.part(str(at))) for at in range(stored.fact("uses", int))]
        return stored.array("key", (32,), np.uint8).tobytes(), uses

    def _write(self, key: bytes, uses: list[Use]) -> None:
        stored = Parcel({"uses": len(uses)}, {"key": np.frombuffer(key, np.uint8)})
        for at, use in enumerate(uses):
            stored |= use.pack().under(str(at))
        write_parcel(self._path, stored)
