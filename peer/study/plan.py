"""From what the user said to all that agents need: a network, a study, and each site's rows."""

from __future__ import annotations

import filecmp
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from peer.algorithms.algorithm import Algorithm
from peer.catalogue import algorithm_class
from peer.data.rows import Column, Labels, Rows, Site, merge_levels
from peer.data.schema import Schema
from peer.errors import BaygoError, Declined
from peer.membership.members import Member
from peer.membership.network import Network
from peer.models.design import used_levels
from peer.models.neural.model import Neural
from peer.study import privacy
from peer.study.examination import Examination, examine
from peer.study.floor import Floor, refusal
from peer.study.resuming import (
    with_choices_of_agent,
    with_choices_of_follower,
    with_choices_of_run,
    with_module_of_agent,
)
from peer.study.settings import Run, Settings
from peer.study.sources import Reader
from peer.study.study import FOUNDING, Study
from peer.study.unused import unused_options
from peer.study.used_rows import UsedRows

# A masked number takes 104 bytes, and a stage of the largest model has millions.
_MASKED_MESSAGE_MB = 1024


@dataclass(frozen=True)
class Plan:
    """`settings` are as they were given. `network` has each member's neighbours spelt out."""

    settings: Settings
    network: Network
    study: Study
    sites: Mapping[str, Site]
    test: Rows | None = None
    notes: tuple[str, ...] = ()
    # Is shown rows that are sent, and whether they replace all. Raises BaygoError to refuse them.
    admit_batch: Callable[[Callable[[], Iterator[Rows]], bool], None] | None = None

    @property
    def run(self) -> Run:
        return self.settings.run

    @property
    def max_message_bytes(self) -> int:
        usual = _MASKED_MESSAGE_MB if self.study.masked else self.study.model.message_mb
        return (self.network.max_message_mb or usual) << 20

    def spelt_out(self) -> Settings:
        """Settings from which each agent makes this network and study by its own rows alone."""
        return self.settings.with_network(self.network) | self.study.keys


def algorithm_of(settings: Settings) -> Algorithm:
    name = settings.learning.algorithm
    algorithm: Algorithm = algorithm_class(name).of(settings.keys, name=name)
    return algorithm


def plan_network(
    settings: Settings,
    tables: Any = None,
    test: Any = None,
    factory: Any = None,
    separate: bool = False,
) -> Plan:
    """Reads every site's rows. `tables` and `test`, in memory, stand in for the files.

    One user holds these rows, so `auto` is open, unless the plan is for `separate` agents.
    """
    algorithm, network = algorithm_of(settings), settings.network
    reader = Reader(with_choices_of_run(settings), tables, None, algorithm.vertical, factory)
    found = examine(reader, algorithm, factory, separate=separate)
    sites = {site.id: site for site in found.dataset.sites if site.id not in network.removed}
    _check_sharing(settings, sites, tables is not None)
    if network.members and (strangers := sorted(sites.keys() - network.members.keys())):
        raise BaygoError(f"the data has rows for {strangers[0]}, which is not a member")
    notes = list(found.dataset.notes)
    notes += [f"{n} has no data, and only relays." for n in network.members if n not in sites]
    ids = list(network.members or sites)
    sites = {name: sites.get(name) or Site(name, found.schema.no_rows()) for name in ids}
    test = reader.test_rows(found.dataset, test, notes)
    chosen = settings | {"model": found.model.name} if factory is None else settings
    masked = privacy.resolve(chosen, len(ids) if separate else 1) == "masked"
    plan = _plan(settings, algorithm, found, ids, algorithm.holders(sites), test, notes, masked)
    _require_passing(plan)
    return plan


def plan_agent(
    settings: Settings,
    agent: str,
    table: Any = None,
    factory: Any = None,
    state: Path | None = None,
    floor: Floor | None = None,
    used_rows: UsedRows | None = None,
    sharers: Mapping[str, int] | None = None,
    *,
    name: str = FOUNDING,
    submission: str = "",
    data_set: str = "",
) -> Plan:
    """Reads the rows of `agent` alone. `state` is its folder, whose choices it keeps.

    The rows that the study uses are compared with, and added to, `used_rows` or those in `state`.
    """
    algorithm, network = algorithm_of(settings), settings.network
    require_member(network, agent)
    settings = with_module_of_agent(_without_shared_file(settings, agent), state, factory)
    own = settings.network.members[agent].data
    tables, follows = None if table is None else {agent: table}, settings.streams.follow and own
    kept, codings = with_choices_of_follower(settings, state if follows else None)
    if follows and kept.schema.settled and (kept.learning.model or factory):
        # The follower reads the file, which may be gone or have a bad line, and the agent serves.
        unread = kept.with_network(network.with_members({})) | {"data": ()}
        found = examine(Reader(unread, None, agent, algorithm.vertical), algorithm, factory)
        notes, test = [], None
    else:
        source = own[0] if table is None and own else table
        kept, stays_numeric = with_choices_of_agent(settings, source, state)
        reader = Reader(kept, tables, agent, algorithm.vertical, factory)
        found = examine(reader, algorithm, factory, stays_numeric)
        test = reader.test_rows(found.dataset, None, notes := list(found.dataset.notes))
    site = next((each for each in found.dataset.sites if each.id == agent), None)
    sites = {agent: site or Site(agent, found.schema.no_rows(), codings=codings)}
    masked = privacy.of_network(settings) == "masked"
    if not settings.learning.privacy and privacy.resolve(settings, len(network.members)) != "open":
        notes.append("The network file has no `privacy`, so every member sees each site's sums.")
    plan = _plan(settings, algorithm, found, list(network.members), sites, test, notes, masked)
    if agent not in plan.network.members:
        raise BaygoError(f"{algorithm.name} pools the rows, so separate agents cannot run it")
    plan = replace(plan, study=replace(plan.study, name=name, submission=submission))
    member, floor = network.members[agent], floor or Floor()
    floor.require_privacy(plan.study, agent, member)
    plan = _with_floor(plan, agent, floor.rows(member), said=floor.min_rows is not None)
    # An agent that has run may have more rows in its store, or a record that is out already.
    if not (state and any([*state.glob("checkpoint-*"), *state.glob("rows.sqlite")])):
        _require_passing(plan)
    if memory := used_rows or (state and UsedRows(state)):
        site = memory.admit(plan.study, plan.sites[agent], data_set, sharers, bool(follows))
        # A followed file serves no other study, and demo rows are nobody's.
        is_compared = not (follows or settings.streams.feed)
        admit = partial(memory.admit_batch, plan.study, data_set) if is_compared else None
        plan = replace(plan, sites={agent: site}, admit_batch=admit)
    return plan


def require_member(network: Network, agent: str) -> None:
    if agent not in network.members:
        others = f"they are {', '.join(network.members)[:500]}"
        known = "it was removed" if agent in network.removed else others
        raise BaygoError(f"{agent} is not among the members in the network file: {known}")


def examine_site(
    settings: Settings, agent: str, table: Any, factory: Any, floor: Floor
) -> tuple[Examination, Site, Study]:
    """What the rows of `agent` would settle by themselves. Raises Declined if they cannot pass."""
    algorithm, learning = algorithm_of(settings), settings.learning
    tables = None if table is None else {agent: table}
    reader = Reader(
        _without_shared_file(settings, agent), tables, agent, algorithm.vertical, factory
    )
    found = examine(reader, algorithm, factory, proposes=True)
    schema, model, member = found.schema, found.model, settings.network.members[agent]
    site = next((s for s in found.dataset.sites if s.id == agent), Site(agent, schema.no_rows()))
    min_rows = max(learning.min_rows or 1, floor.rows(member))
    study = Study(schema, model, algorithm, min_rows=min_rows)
    study = study.under_masks(learning.privacy == "masked")
    floor.require_privacy(study, agent, member)
    if not algorithm.is_exact(model):
        # The names of its levels are about to leave, so no rare one may be among them.
        if reason := refusal(study, site):
            raise Declined(reason)
        schema = _with_levels(schema, [site.rows])
        if not algorithm.vertical:
            schema = algorithm.schema_for(model, schema, [site.rows])
    return replace(found, schema=schema), site, study


def _with_floor(plan: Plan, agent: str, floor: int, said: bool) -> Plan:
    notes, member = plan.notes, plan.network.members[agent]
    if not said and min(plan.settings.learning.min_rows or floor, member.min_rows or floor) < floor:
        notes += (f"{agent} keeps min_rows = {floor}: only its own --min-rows can lower that.",)
    study = replace(plan.study, min_rows=max(plan.study.min_rows, floor))
    return replace(plan, study=study, notes=notes)


def _require_passing(plan: Plan) -> None:
    for site in plan.sites.values():
        if reason := refusal(plan.study, site):
            raise Declined(reason)


def check_streams(settings: Settings) -> None:
    if settings.streams.feed and settings.sites.data != ("demo",):
        raise BaygoError('`feed` generates rows for data = "demo" only')


def _plan(
    settings: Settings,
    algorithm: Algorithm,
    found: Examination,
    ids: Sequence[str],
    sites: Mapping[str, Site],
    test: Rows | None,
    notes: Sequence[str],
    masked: bool,
) -> Plan:
    learning, schema, model = settings.learning, found.schema, found.model
    algorithm.require(model)
    notes = (*notes, *unused_options(settings, model, algorithm))
    algorithm, network = algorithm.on(settings.network, ids, learning.seed, schema.site)
    test = algorithm.test_rows(test, asked=settings.run.test is not None)
    if settings.run.until_accuracy is not None and not (test and isinstance(test.target, Labels)):
        raise BaygoError("--until-accuracy needs a categorical target, and rows under --test")
    if not algorithm.ends_in_totals(model):
        if masked:
            raise BaygoError(
                f"masks hide totals, and {model.name} under {algorithm.name} shares each site's "
                "weights or beliefs: set `privacy` to open"
            )
        if settings.is_streaming:
            raise BaygoError("follow, feed and half_life need --algorithm baygo")
    if not algorithm.is_exact(model):
        if settings.keys.get("half_life"):
            raise BaygoError("half_life needs a small model and --algorithm baygo")
        if len(sites) == len(network.members):
            schema = _with_levels(schema, [site.rows for site in sites.values()])
    schema = algorithm.schema_for(model, schema, [site.rows for site in sites.values()])
    lockstep = not algorithm.asynchronous if learning.lockstep is None else learning.lockstep
    study = Study(
        schema,
        model,
        algorithm,
        learning.seed,
        learning.rounds,
        learning.min_rows or 1,
        lockstep,
        is_stream=bool(settings.streams.follow or settings.streams.feed),
    ).under_masks(masked)
    sites = {name: _prepared(study, site) for name, site in sites.items()}
    sites = algorithm.with_inputs(study, sites)
    notes = (*notes, *(model.pretrained_notes(schema) if isinstance(model, Neural) else ()))
    rounds = algorithm.default_rounds(study, sites)
    return Plan(
        settings, network, replace(study, rounds=study.rounds or rounds), sites, test, notes
    )


def _prepared(study: Study, site: Site) -> Site:
    try:
        return study.algorithm.prepared(study, site)
    except BaygoError as error:
        raise BaygoError(f"{site.source or 'the data'} (site {site.id}): {error}") from None


def _check_sharing(settings: Settings, found: Mapping[str, Site], in_memory: bool) -> None:
    sites, network = settings.sites, settings.network
    if not (sites.data or in_memory) and (sites.given() or settings.schema.site):
        raise BaygoError("each member has its own data, so there is none for agents, site or split")
    if sites.split != "iid" and len(found) == 1 and sites.agents is None:
        raise BaygoError(f"--split {sites.split} needs --agents, to say how many share the rows")
    listed = len(network.members) + len(network.removed)
    if isinstance(sites.agents, int) and network.members and sites.agents > listed:
        raise BaygoError(
            f"the file lists {listed} members, so there cannot be {sites.agents} agents"
        )


def _without_shared_file(settings: Settings, agent: str) -> Settings:
    """Of a table that a split shares out, an agent takes its share, however it came by the file."""
    sites, network, member = settings.sites, settings.network, settings.network.members[agent]
    if len(sites.data) != 1 or settings.schema.site or sites.agents is None or not member.data:
        return settings
    files = Path(member.data[0]), Path(sites.data[0])
    if not (all(file.is_file() for file in files) and filecmp.cmp(*files, shallow=False)):
        return settings
    member = Member.of(member.given() | {"data": ()})
    return settings.with_network(network.with_members(network.members | {agent: member}))


def _with_levels(schema: Schema, batches: Sequence[Rows]) -> Schema:
    """Rules without evidence records need every level and class before they start."""

    def levels(columns: Sequence[Column | None]) -> tuple[str, ...]:
        return merge_levels([used_levels(each) for each in columns if isinstance(each, Labels)])

    names = dict.fromkeys(name for rows in batches for name in rows.features)
    found = {name: levels([rows.features.get(name) for rows in batches]) for name in names}
    return schema.knowing(
        levels={**{name: each for name, each in found.items() if each}, **schema.levels},
        classes=schema.classes or levels([rows.target for rows in batches]) or None,
    )
