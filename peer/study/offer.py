"""What a site offers to studies: its data sets, the code that it allows, and its policy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from pathlib import Path
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np

from peer.catalogue import names_code
from peer.data.codings import few_values
from peer.data.formats.opening import is_path
from peer.data.rows import ITEM, Column, Labels, Rows
from peer.data.sensors import TARGET, sensor_rows
from peer.data.shards import read_site
from peer.data.sources import header_of
from peer.data.values import key, quoted
from peer.errors import Declined
from peer.membership.members import Member
from peer.models.neural.architecture import import_factory
from peer.models.neural.store import LABEL
from peer.options import split_commas
from peer.study.agreement import Agreement, Reading
from peer.study.files import plain
from peer.study.floor import ONE_OWNER, Floor
from peer.study.plan import Plan, examine_site, plan_agent
from peer.study.policy import Policy
from peer.study.settings import Settings, parse
from peer.study.sources import Reader
from peer.study.submission import Submission
from peer.study.used_rows import UsedRows

UNNAMED = "default"
# The keys of the network file that say how the unnamed data set is written.
_HOW_WRITTEN = ("site", "decimal", "missing", "encoding", "names")


def names_a_study(settings: Settings) -> bool:
    """Whether a network file has a study of its own, the founding one."""
    schema = settings.schema
    return bool(schema.target or schema.formula or settings.learning.model or settings.sites.data)


@dataclass(frozen=True)
class SiteOffer:
    """`settings` are the agent's own. Their data for `site`, if any, is its unnamed data set."""

    site: str
    settings: Settings
    data_sets: Mapping[str, Any] = field(default_factory=dict)  # paths, or tables in memory
    policy: Policy = field(default_factory=Policy)
    modules: tuple[str, ...] = ()  # each as MODULE:FACTORY
    floor: Floor = field(default_factory=Floor)
    used_rows: UsedRows | None = None
    _columns: WeakValueDictionary[object, np.ndarray] = field(default_factory=WeakValueDictionary)

    @property
    def names(self) -> list[str]:
        has_unnamed = self._own_file or self.settings.sites.data
        return sorted({*self.data_sets, *[UNNAMED] * bool(has_unnamed)})

    def data_set(self, study: Submission) -> str:
        """The one that the study means. Raises Declined, having looked at no table."""
        names = self.names
        name = study.data_set or (names[0] if len(names) == 1 else UNNAMED)
        if absent := [each for each in (name, *study.tables.values()) if each not in names]:
            what = f"data set {absent[0]!r}" if study.data_set or name in names else "unnamed data"
            others = f"--data-set takes {', '.join(names)}" if names else "it has no data at all"
            raise Declined(f"it offers no {what}: {others}")
        self._check_code(study)
        return name

    def header(self, study: Submission) -> tuple[str, ...]:
        settings, table, _ = self._settings(study, self.data_set(study))
        own = settings.network.members[self.site].data or settings.sites.data
        if table is None and own == ("demo",):
            return (*sensor_rows(0, 0).features, TARGET)
        if Reader(settings).opener.takes(own[0] if table is None else table):
            return ITEM, settings.schema.target or LABEL
        columns = replace(settings.schema.columns, growing=settings.streams.follow)
        return header_of(own[0] if table is None else table, columns)

    def read(self, study: Submission) -> Reading:
        """Raises Declined with a reason for all to see, or BaygoError with one for the site."""
        header = set(map(key, self.header(study)))
        absent = [name for name in study.named_columns if key(name) not in header]
        if (target := study.settings.schema.target) in absent:  # it may name several, as A,B
            absent.remove(target)
            absent = [name for name in split_commas(target) if key(name) not in header] + absent
        if absent:
            raise Declined(f"its data set has no column {', '.join(map(quoted, absent[:20]))}")
        settings, table, factory = self._settings(study, self.data_set(study))
        found, site, own = examine_site(settings, self.site, table, factory, self.floor)
        data_set = "" if (name := self.data_set(study)) == UNNAMED else name
        memory = self.used_rows if own.masked else None
        was_small = self.used_rows and self.used_rows.was_small(own, site, data_set)
        asked, columns = dict(settings.schema), {**site.rows.features}
        if found.schema.target and site.rows.target is not None:
            columns[found.schema.target] = site.rows.target
        numbers = {name: each for name, each in columns.items() if isinstance(each, np.ndarray)}
        return Reading(
            found=plain({k: v for k, v in found.schema if v != asked[k] or k == "features"}),
            model=None if study.settings.learning.model else found.model.name,
            binary=tuple(n for n, c in numbers.items() if {*(few_values(c) or "-")} <= {"0", "1"}),
            codings=dict(site.codings),
            alone=not (own.masked and (was_small or own.guard.objection(site.rows))),
            close=memory.closeness(own, site, data_set) if memory else {},
        )

    def plan(
        self, study: Submission, agreement: Agreement, own: Reading | None, digest: str, state: Path
    ) -> Plan:
        """Without its `own` reading the site only relays, and no table is opened."""
        self._check_code(study)
        name = self.data_set(study) if own else None
        settings, table, factory = self._settings(study, name)
        agreed = {"features": own.found.get("features") if own else None, **agreement.keys}
        me = settings.network.members[self.site]
        members = {
            each: (me if each == self.site else Member()).model_copy(update={"neighbours": others})
            for each, others in agreement.links.items()
        }
        settings |= {**parse(agreed, folder=None).keys, "members": members}
        floor, data_set = self.floor if own else ONE_OWNER, "" if name == UNNAMED else name or ""
        known = {"name": study.name, "submission": digest, "data_set": data_set}
        sharers = {e: len(sites) for e, sites in agreement.sharers.items() if self.site in sites}
        plan = plan_agent(
            settings, self.site, table, factory, state, floor, self.used_rows, sharers, **known
        )
        site = plan.sites[self.site]
        return replace(plan, sites={self.site: replace(site, rows=site.rows.map(self._interned))})

    def _interned(self, column: Column) -> Column:
        """Studies of the same rows hold one copy of each column between them."""
        if isinstance(column, Labels):
            return Labels(cast(np.ndarray, self._interned(column.codes)), column.levels)
        content = blake2b(np.ascontiguousarray(column).reshape(-1).view(np.uint8).data).digest()
        return self._columns.setdefault((column.dtype.str, column.shape, content), column)

    @property
    def _own_file(self) -> tuple[str, ...]:
        return self.settings.network.members[self.site].data

    def _as_table(self, rows: Rows) -> dict[str, np.ndarray]:
        """`baygo deploy` hands a site its rows as the network file's own study has read them."""
        named = {**rows.features, self.settings.schema.target or "": rows.target}
        return {
            name: np.array(each.levels, object)[each.codes] if isinstance(each, Labels) else each
            for name, each in named.items()
            if name and each is not None
        }

    def _check_code(self, study: Submission) -> None:
        if refused := [name for name in study.modules if name not in self.modules]:
            raise Declined(f"it does not allow the code {refused[0]}, which takes --allow-module")

    def _settings(self, study: Submission, name: str | None) -> tuple[Settings, Any, Any]:
        """With the data set of that name, or none; also the table in memory and the factory."""
        network, sites = self.settings.network, self.settings.sites
        source: Any = self.data_sets.get(name or "")
        files: tuple[str, ...] = (str(source),) if is_path(source) else ()
        keys: dict[str, Any] = {}
        if name == UNNAMED:
            keys = {k: v for k, v in self.settings.keys.items() if k in _HOW_WRITTEN}
            if source is None:
                files = self._own_file
                sharers = tuple(n for n, each in network.members.items() if not each.data)
                is_dealt = len(sites.data) == 1 and self.settings.schema.site is None
                keys |= dict(sites) | {"agents": sites.agents or (is_dealt and sharers) or None}
            if (path := next(iter(files), "")).endswith(".safetensors"):
                keys, files, source = {}, (), self._as_table(read_site(Path(path)).rows)
        keys |= study.settings.keys
        for option, data_set in study.tables.items() if name else ():
            if not is_path(path := self.data_sets.get(data_set, ())):
                raise Declined(f"its data set {data_set!r} is no named file")
            keys[option] = Path(path)
        factory = import_factory(keys["model"]) if names_code(keys.get("model", "")) else None
        if hasattr(factory, "evidence"):
            del keys["model"]
        else:
            factory = None
        me = network.members[self.site].model_copy(update={"data": files})
        members = dict.fromkeys(study.links, Member()) | {self.site: me}
        settings = Settings(keys | {"name": network.name, "members": members})
        return settings, None if files else source, factory
