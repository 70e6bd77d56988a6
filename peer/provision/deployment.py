"""What every kind of deployment starts from: one network file for all, and each site's rows."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path

from peer.catalogue import PROVISIONAL_MODEL, model_class
from peer.data.rows import Column, Labels, Site
from peer.errors import BaygoError
from peer.membership.authority import issue_network
from peer.membership.credentials import Credentials, Identity, Role, authority_files
from peer.membership.members import Member
from peer.membership.network import Network
from peer.models.design import used_levels
from peer.provision.code import Code, gather
from peer.provision.folder import FIRST_METRICS_PORT, FIRST_PORT, guard_advice, settle
from peer.provision.output import HEADER, File
from peer.provision.signed_list import sign_into_folder
from peer.study import privacy
from peer.study.files import FILE_NAME, settings_text
from peer.study.offer import UNNAMED, names_a_study
from peer.study.plan import algorithm_of, check_streams, plan_network
from peer.study.policy import Policy
from peer.study.settings import Settings
from peer.study.submission import NAME

ROWS_FILE, RULES_FILE = "rows.safetensors", "approve.toml"
# In a container each agent has the ports to itself.
AGENT_PORT, METRICS_PORT = FIRST_PORT, FIRST_METRICS_PORT
_TAKEN_NAMES = ("grafana", "keys", "localhost", "operator", "prometheus")


def safe_name(text: str) -> str:
    """For a host, service, volume or unit. It depends on `text` alone, so state stays with it."""
    # A host that begins with a digit may pass for an address; Compose keeps x- for extensions.
    beginning = "(?!x-)[a-z]"
    is_plain = len(text) < 25 and re.fullmatch(f"{beginning}[a-z0-9]*(-[a-z0-9]+)*", text)
    if is_plain and text not in _TAKEN_NAMES:
        return text
    letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    stem = "-".join(re.findall("[a-z0-9]+", letters))
    stem = stem if re.match(beginning, f"{stem}-") else f"a{stem}"
    return f"{stem[:15].rstrip('-')}-{sha256(text.encode()).hexdigest()[:8]}"


@dataclass(frozen=True)
class Deployment:
    """`settings` name no file of this machine. A member that has no rows here relays."""

    settings: Settings
    rows: Mapping[str, Site]  # to be handed to that member alone
    in_place: Mapping[str, Path]  # files and folders that members read where they are
    attachments: Mapping[str, bytes]  # what every agent needs beside the network file
    credentials: Path | None
    notes: tuple[str, ...]
    neural: bool = False  # studies to come may need torch
    code: Code = field(default_factory=Code)

    @property
    def network(self) -> Network:
        return self.settings.network

    @property
    def name(self) -> str:
        return safe_name(self.network.name)

    @property
    def extras(self) -> str:
        return "neural" if self.neural or _modules(self.settings) else ""

    def neighbours(self, agent: str) -> tuple[str, ...]:
        return self.network.members[agent].neighbours or ()

    def sources(self, agent: str) -> dict[str, Path]:
        """By the name of the data set: what the member reads as it is, in this machine's terms."""
        own = {UNNAMED: self.in_place[agent]} if agent in self.in_place else {}
        named = self.network.members[agent].data_sets
        return own | {name: Path(os.path.abspath(path)) for name, path in named.items()}

    def rules(self, agent: str) -> dict[str, bytes]:
        """By file name: the member's rules of approval, if it has any."""
        path = self.network.members[agent].approve
        return {RULES_FILE: path.read_bytes()} if isinstance(path, Path) else {}

    def arguments(self, agent: str, data: Mapping[str, Path | str], own: Path | str) -> list[str]:
        """Of `baygo agent`, given where it finds each data set, and the folder of its rules."""
        named = {name: path for name, path in data.items() if name != UNNAMED}
        rules = {"approve": Path(own, RULES_FILE)} if self.rules(agent) else {}
        member = self.network.members[agent].model_copy(update={"data_sets": named, **rules})
        return [*([f"--data={data[UNNAMED]}"] if UNNAMED in data else []), *member.site_arguments]

    def shared_files(
        self, members: dict[str, Member], credentials: Path | None = None
    ) -> dict[str, File]:
        """What lies in every agent's folder of settings."""
        # Any folder would do: paths inside it are written as relative ones.
        home = Path("/settings")
        tables = {key: home / path for key, path in _tables(self.settings).items()}
        blank: dict[str, object] = {"approve": None, "allow_modules": (), "data_sets": {}}
        members = {name: each.model_copy(update=blank) for name, each in members.items()}
        shared = self.settings | {"members": members, "credentials": credentials, **tables}
        text = settings_text(shared, home)
        attached = {name: File(content) for name, content in self.attachments.items()}
        return {FILE_NAME: File(HEADER + text), **attached}

    def container_files(self, host: Callable[[str], str]) -> dict[str, File]:
        members = {
            agent: Member(
                address=f"{host(agent)}:{AGENT_PORT}",
                metrics=f"0.0.0.0:{METRICS_PORT}",
                neighbours=self.neighbours(agent),
            )
            for agent in self.network.members
        }
        return self.shared_files(members, Path("/credentials"))

    def keys(self, agent: str) -> dict[str, bytes]:
        """By file name: the authority's certificate, and this member's certificate and key."""
        if self.network.insecure:
            return {}
        folder, identity = self.credentials, Identity(Role.AGENT, agent)
        assert folder is not None  # a file always has a default
        paths = authority_files(folder)[0], *identity.files(folder)
        if self._has_joined(agent):
            return {path.name: path.read_bytes() for path in paths[:2]}
        held = Credentials.load(folder, identity)
        contents = held.authority, held.certificate, held.key
        return {path.name: content for path, content in zip(paths, contents, strict=True)}

    def with_credentials(self) -> Deployment:
        """Issues them if there are none, and signs the list of members if the file has none."""
        folder, network, settings = self.credentials, self.network, self.settings
        if network.insecure or folder is None:
            return self
        if not folder.exists():
            issue_network(folder, network.members)
        if network.signed_list is None and authority_files(folder)[1].exists():
            settings |= {"signed_list": sign_into_folder(network, folder)}
        notes = (
            f"{agent} keeps its own key: put it beside its certificate where it runs."
            for agent in filter(self._has_joined, network.members)
        )
        return replace(self, settings=settings, notes=(*self.notes, *notes))

    def _has_joined(self, agent: str) -> bool:
        certificate, key = Identity(Role.AGENT, agent).files(self.credentials or Path())
        return certificate.exists() and not key.exists()


def prepare(
    settings: Settings, requirements: Path | None = None, included: Sequence[Path] = ()
) -> Deployment:
    """`requirements` and `included` add to the user's own code, which every agent gets."""
    _check_offers(settings.network)
    code = gather(_modules(settings), requirements, included, _private(settings))
    settings = privacy.pinned(settings)
    network, data, follow = settings.network, settings.sites.data, settings.streams.follow
    notes: tuple[str, ...] = ()
    if settings.run.test or settings.run.until_accuracy:
        notes = ("Deployed agents get no test rows: `baygo predict` asks one about any rows.",)
    if network.insecure:
        notes += ("These agents talk in plaintext: anyone who reaches one can join or change it.",)
    settings |= dict.fromkeys(("test", "until_accuracy", "history", "out"))
    own = {name: each.data[0] for name, each in network.members.items() if each.data}
    absent = [name for name, path in own.items() if not os.path.exists(path) and path != "demo"]
    if absent and data:
        raise BaygoError(f"{own[absent[0]]}, the data of {absent[0]}, does not exist")
    if 0 < len(absent) < len(own) and names_a_study(settings):
        notes += (
            f"{own[absent[0]]}, the data of {absent[0]}, is not on this machine, so no rows are "
            "handed out: every member reads its file on its own machine.",
        )
    sites: Mapping[str, Site] = {}
    private = algorithm_of(settings).private
    if not names_a_study(settings):
        # Studies to come may ask for any column, so each member reads its own file as it is.
        absent, settings = list(own), _without_reading(settings)
        notes += tuple(
            f"{name} has no `data`, and only relays."
            for name, each in network.members.items()
            if not (each.data or each.data_sets)
        )
    elif absent or not (own or data):
        settings = _without_reading(settings)
    else:
        plan = plan_network(settings)
        settings = plan.spelt_out() | dict.fromkeys(private)  # the sites now hold their parts
        sites, notes = plan.sites, (*notes, *plan.notes, *guard_advice(settings, plan))
    if follow and data:
        raise BaygoError("to follow files, give each member its own `data` in the network file")
    check_streams(settings)
    in_place = {name: Path(os.path.abspath(own[name])) for name in own if absent or follow}
    in_place |= (folders := _lazy_sources(sites))
    generated = tuple(name for name in sites if data == ("demo",) and name not in own)
    attachments, remarks = _attachments(settings, private)
    portable = settings | {
        "members": {
            name: member.model_copy(update={"data": (), "state": None})
            for name, member in settings.network.members.items()
        },
        "data": data if generated else (),
        "agents": (settings.sites.agents or generated) if generated else None,
        "credentials": None,
        **{key: Path(_table_name(key, path)) for key, path in _tables(settings).items()},
    }
    # A following member without a file has nothing to follow, and no rows either.
    skipped = {*generated, *folders, *(sites if follow else ())}
    rows = {name: _own(site) for name, site in sites.items() if name not in skipped}
    notes = (*notes, *remarks, *code.notes)
    return Deployment(portable, rows, in_place, attachments, network.credentials, notes, code=code)


def _check_offers(network: Network) -> None:
    for agent, member in network.members.items():
        Policy.named(str(member.approve or "manual"))
        for name in member.data_sets:
            if name == UNNAMED or not NAME.fullmatch(name):
                raise BaygoError(f"{name!r}, a data set of {agent}, needs another name")


def _private(settings: Settings) -> dict[Path, str]:
    found = {Path(each): "the data" for each in settings.sites.data}
    for agent, member in settings.network.members.items():
        own = [*map(Path, member.data), *member.data_sets.values()]
        found |= dict.fromkeys(own, f"the data of {agent}")
    credentials = settings.network.credentials
    return found | ({credentials: "the keys"} if credentials else {})


def _lazy_sources(sites: Mapping[str, Site]) -> dict[str, Path]:
    """Folders of images, and what a job's data set reads. Their rows cannot be handed out."""
    lazy = {n: site for n, site in sites.items() if site.rows.store is not None}
    paths = {name: Path(os.path.abspath(site.source)) for name, site in lazy.items()}
    if len(set(paths.values())) < len(paths):
        raise BaygoError("each site would get all of the one source: give each its own `data`")
    return paths


def _own(site: Site) -> Site:
    """Sites cut from one table share its list of levels, which tells of the other sites' rows."""

    def trimmed(column: Column) -> Column:
        if not isinstance(column, Labels):
            return column
        levels = used_levels(column)
        return Labels(column.positions(levels), levels)

    return replace(site, rows=site.rows.map(trimmed), source=site.id)


def _without_reading(settings: Settings) -> Settings:
    """For sites whose files are on their own machines."""
    members = settings.network.members
    bare = {name: each.model_copy(update={"data": ()}) for name, each in members.items()}
    spelt_out, _ = settle(settings | {"members": bare})
    may_relay = not names_a_study(settings) and any(
        each.data or each.data_sets for each in members.values()
    )
    for name in () if may_relay else spelt_out.network.members:
        if not settings.schema.settled and not members.get(name, Member()).data:
            raise BaygoError(
                f"{name} has no data: give the member `data`, the path of its file on its own "
                "machine, or give the network `data` to share out"
            )
    return spelt_out | {"privacy": settings.learning.privacy}


def _modules(settings: Settings) -> set[str]:
    """The names of the models that need torch, with those that members allow."""
    name = settings.learning.model or PROVISIONAL_MODEL
    own = algorithm_of(settings).modules(model_class(name).of(settings.keys, name=name))
    return own.union(*(each.allow_modules for each in settings.network.members.values()))


def _tables(settings: Settings) -> dict[str, Path]:
    """Side tables, such as a stream or hypotheses, that the settings name and do not hold."""
    paths = {key: path for key, path in settings.keys.items() if isinstance(path, Path)}
    return {key: path for key, path in paths.items() if key != "credentials"}


def _table_name(key: str, path: Path) -> str:
    return key + "".join(re.findall(r"\.\w+", path.name, re.ASCII)[-2:])


def _attachments(
    settings: Settings, private: Collection[str]
) -> tuple[dict[str, bytes], list[str]]:
    attached, notes = {}, []
    for key, path in _tables(settings).items():
        attached[name := _table_name(key, path)] = b"" if key in private else path.read_bytes()
        if key in private:
            notes.append(
                f"{name} is left empty, as one site must not get another's observations: fill it "
                "on each machine with that site's own."
            )
    return attached, notes
