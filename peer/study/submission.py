"""A study as it is submitted: a name, a data set, sites and options. It holds no path or code."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from peer.algorithms.algorithm import Algorithm
from peer.catalogue import PROVISIONAL_MODEL, model_class, names_code
from peer.data.schema import Schema
from peer.errors import BaygoError
from peer.membership.members import AgentId, Member
from peer.membership.network import Network
from peer.models.descriptive.summary import DescriptiveModel
from peer.models.model import Model
from peer.options import flag
from peer.study import privacy
from peer.study.examination import implied_model, require_knots
from peer.study.files import plain
from peer.study.plan import algorithm_of
from peer.study.settings import Run, Settings, Sites, parse
from peer.study.study import FOUNDING
from peer.study.unused import unused_options
from peer.totals.masking.sites import FEWEST_SITES

NAME = re.compile(r"\w[\w.-]{0,63}")
# Where rows lie, who is a member and what is written to disk are each site's own business.
SITES_OWN = frozenset(
    {*Sites.model_fields, *Network.model_fields, *Run.model_fields, "site", "feed"}
) - {"max_message_mb"}


def check_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise ValueError(
            f"{name[:80]!r} is no name: use 1 to 64 letters, digits, dots, dashes and underscores"
        )
    return name


Name = Annotated[str, AfterValidator(check_name)]


class Body(BaseModel):
    """The content of a signed document."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    def encode(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode()


class Submission(Body):
    name: Name
    time: datetime  # by the submitter's clock
    sites: tuple[AgentId, ...] = Field(min_length=1)
    # The submitter chose the sites, so a result without one of them is not complete.
    chosen: bool = False
    # Each member's neighbours then, so that all agents choose the same relays.
    links: dict[AgentId, tuple[AgentId, ...]]
    data_set: Name | None = None  # None: the site's only one, or its unnamed one
    # The data sets that stand for the algorithm's private tables, by key.
    tables: dict[str, Name] = Field(default_factory=dict)
    options: dict[str, Any]

    @cached_property
    def settings(self) -> Settings:
        """Raises BaygoError for what a study may not say. It reads and imports nothing."""
        if odd := sorted(self.options.keys() & SITES_OWN):
            raise BaygoError(f"a study cannot set {flag(odd[0])}: that is each site's to say")
        settings = parse(self.options, folder=None)
        if self.tables.keys() != set(algorithm_of(settings).private):
            keys = " and ".join(map(flag, algorithm_of(settings).private)) or "no table"
            name = settings.learning.algorithm
            raise BaygoError(f"{name} takes {keys} with the name of a data set that sites offer")
        if {*self.sites, *(n for each in self.links.values() for n in each)} - self.links.keys():
            raise BaygoError("the study's links lack one of its sites")
        return settings

    @property
    def algorithm(self) -> Algorithm:
        return algorithm_of(self.settings)

    @property
    def model(self) -> Model:
        """The named one, unloaded. If the rows are to choose, a stand-in."""
        name = _model_name(self.settings) or PROVISIONAL_MODEL
        model: Model = model_class(name).of(self.settings.keys, name=name)
        return self.algorithm.model_for(model, self.settings.keys)

    @property
    def modules(self) -> list[str]:
        """The code that a site would have to import."""
        return sorted(name for name in self.algorithm.modules(self.model) if names_code(name))

    @property
    def asks_masks(self) -> bool:
        return self.settings.learning.privacy == "masked"

    @property
    def is_masked(self) -> bool:
        """Whether all that sites send is masked. A neural model's weights never are."""
        return self.asks_masks and self.algorithm.is_exact(self.model)

    @property
    def columns(self) -> tuple[str, ...] | None:
        """Those that it reads, or None if it takes every column of a site's table."""
        schema = self._schema
        formula, columns = schema.derivation.formula, self.algorithm.columns(schema.columns)
        if formula.has_dot if formula else schema.features is None or self.algorithm.vertical:
            return None
        return tuple(dict.fromkeys((*self.named_columns, *(columns.features or ()))))

    @property
    def named_columns(self) -> tuple[str, ...]:
        schema = self._schema
        features = () if self.algorithm.vertical else schema.features or ()
        return tuple(dict.fromkeys((*schema.derivation.inputs, *features)))

    @property
    def _schema(self) -> Schema:
        schema, model = self.settings.schema, self.model
        return model.asks(schema) if isinstance(model, DescriptiveModel) else schema


def draft(
    network: Network,
    name: str,
    options: Mapping[str, Any],
    sites: Sequence[str] = (),
    data_set: str | None = None,
) -> Submission:
    """On the submitter's machine, whose side tables it reads. `network` is linked."""
    if name == FOUNDING:
        raise BaygoError(f"{FOUNDING!r} names the study of the network file: give another --name")
    if strangers := sorted(set(sites) - network.members.keys()):
        raise BaygoError(f"--sites names {strangers[0]}, which is not a member")
    ids, given = list(dict.fromkeys(sites or network.members)), dict(options)
    graph = parse({"graph": given.pop("graph", None)}).network.graph
    algorithm = algorithm_of(parse({"algorithm": given.get("algorithm", "baygo")}))
    tables = {key: str(given.pop(key)) for key in algorithm.private if key in given}
    settings = parse(given)
    algorithm, keys = algorithm_of(settings), dict(settings.keys)
    if model_name := _model_name(settings):
        model = model_class(model_name).of(keys, name=model_name)
        # Only the sites need torch.
        model = model if model.needs_torch else model.loaded()
        algorithm.require(model := algorithm.model_for(model, keys))
        unused_options(settings, model, algorithm)
        keys |= {key: value for key, value in model.as_keys().items() if key in keys}
    algorithm, links = _linked(algorithm, network, ids, graph, settings.learning.seed)
    keys |= {key: value for key, value in algorithm.as_keys().items() if key in keys}
    keys["privacy"] = privacy.resolve(settings, len(ids))
    try:
        submission = Submission(
            name=check_name(name),
            time=datetime.now(UTC),
            sites=tuple(ids),
            chosen=bool(sites),
            links=links,
            data_set=data_set and check_name(data_set),
            tables={key: check_name(each) for key, each in tables.items()},
            options=plain({key: value for key, value in keys.items() if value is not None}),
        )
    except ValueError as error:
        raise BaygoError(f"{error}. A study names a data set, and never a path") from None
    if problem := next(_mistakes(submission), None):
        raise BaygoError(problem)
    return submission


def _model_name(settings: Settings) -> str | None:
    return implied_model(settings)[0]


def _linked(
    algorithm: Algorithm, network: Network, ids: Sequence[str], graph: str | None, seed: int
) -> tuple[Algorithm, dict[str, tuple[str, ...]]]:
    """The algorithm with its tables' values, and the links that the study may use."""
    physical = dict(network.neighbours)
    if algorithm.asynchronous:
        if graph:
            raise BaygoError(f"{algorithm.name} uses the network's links, so it takes no --graph")
        return algorithm, physical
    among = {n: Member(neighbours=tuple(o for o in physical[n] if o in ids)) for n in ids}
    try:
        algorithm, own = algorithm.on(Network.of({}, members=among, graph=graph), ids, seed, None)
    except BaygoError as error:
        raise BaygoError(f"among the sites {', '.join(ids)[:300]}: {error}") from None
    if own.members.keys() != set(ids):
        raise BaygoError(f"{algorithm.name} pools the rows, so separate agents cannot run it")
    for name, others in own.neighbours.items():
        if absent := sorted(set(others) - set(physical[name])):
            raise BaygoError(
                f"the study's graph joins {name} and {absent[0]}, which are not neighbours in the "
                "network: `baygo member add --neighbours` links them"
            )
    return algorithm, dict(own.neighbours)


def _mistakes(submission: Submission) -> Iterator[str]:
    """What every site would refuse, checked before any officer is asked to approve."""
    settings, algorithm, model = submission.settings, submission.algorithm, submission.model
    schema, has_totals = settings.schema, algorithm.ends_in_totals(model)
    require_knots(settings, algorithm, schema, model)
    if not (schema.target or schema.formula or _model_name(settings)):
        yield "say what to learn, with --target or --formula"
    if submission.asks_masks and not has_totals:
        yield f"masks hide totals, and {model.name} under {algorithm.name} shares weights"
    if submission.asks_masks and len(submission.sites) < FEWEST_SITES:
        yield f"masks need {FEWEST_SITES} sites: give more --sites, or --privacy open"
    if settings.streams.given() and not has_totals:
        yield "--follow needs --algorithm baygo"
