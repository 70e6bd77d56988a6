"""What every kind of deployment starts from: one network file for all, and each site's rows."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

from peer.assembly.plan import check_feed, plan_network
from peer.config.files import FILE_NAME, network_text
from peer.config.members import Member
from peer.config.network import Network
from peer.data.rows import Column, Labels, Site
from peer.errors import BaygoError
from peer.models.design import used_levels
from peer.provision.folder import FIRST_METRICS_PORT, FIRST_PORT, settle
from peer.provision.output import HEADER, File
from peer.runtime.credentials import Credentials, Identity, Role, authority_files, issue_network

ROWS_FILE = "rows.safetensors"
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
    """`network` names no file of this machine. A member that has no rows here relays."""

    network: Network
    rows: Mapping[str, Site]  # to be handed to that member alone
    in_place: Mapping[str, Path]  # files that members read where they are
    attachments: Mapping[str, bytes]  # what every agent needs beside the network file
    credentials: Path | None
    notes: tuple[str, ...]

    @property
    def name(self) -> str:
        return safe_name(self.network.name)

    @property
    def extras(self) -> str:
        return "neural" if _models(self.network) else ""

    def neighbours(self, agent: str) -> tuple[str, ...]:
        return self.network.members[agent].neighbours or ()

    def shared_files(
        self, members: dict[str, Member], credentials: Path | None = None
    ) -> dict[str, File]:
        """What lies in every agent's folder of settings."""
        # Any folder would do: paths inside it are written as relative ones.
        home = Path("/settings")
        tables = {key: home / path for key, path in _tables(self.network).items()}
        network = self.network.changed(members=members, credentials=credentials, **tables)
        text = network_text(network, home)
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
        if not folder.exists():
            issue_network(folder, self.network.members)
        held = Credentials.load(folder, identity)
        paths = authority_files(folder)[0], *identity.files(folder)
        contents = held.authority, held.certificate, held.key
        return {path.name: content for path, content in zip(paths, contents, strict=True)}


def prepare(network: Network) -> Deployment:
    notes: tuple[str, ...] = ()
    if network.test or network.until_accuracy:
        notes = ("Deployed agents get no test rows: `baygo predict` asks one about any rows.",)
    if network.insecure:
        notes += ("These agents talk in plaintext: anyone who reaches one can join or change it.",)
    network = network.changed(test=None, until_accuracy=None, history=None, out=None)
    own = {name: each.data[0] for name, each in network.members.items() if each.data}
    absent = [name for name, path in own.items() if not os.path.exists(path) and path != "demo"]
    if absent and network.data:
        raise BaygoError(f"{own[absent[0]]}, the data of {absent[0]}, does not exist")
    if 0 < len(absent) < len(own):
        notes += (
            f"{own[absent[0]]}, the data of {absent[0]}, is not on this machine, so no rows are "
            "handed out: every member reads its file on its own machine.",
        )
    sites: Mapping[str, Site] = {}
    if absent or not (own or network.data):
        network = _without_reading(network)
    else:
        plan = plan_network(network)
        network, sites, notes = plan.network, plan.sites, (*notes, *plan.notes)
        if network.stream:
            from peer.assembly.heterogeneous.social import with_own_stream

            sites = {name: with_own_stream(network, site) for name, site in sites.items()}
            network = network.changed(stream=None)
    if network.stream:
        notes += (
            f"{_table_name('stream', network.stream)} is left empty, as one site must not get "
            "another's observations: fill it on each machine with that site's own.",
        )
    if network.follow and network.data:
        raise BaygoError("to follow files, give each member its own `data` in the network file")
    check_feed(network)
    in_place = {name: Path(os.path.abspath(own[name])) for name in own if absent or network.follow}
    generated = tuple(name for name in sites if network.data == ("demo",) and name not in own)
    attachments, remarks = _attachments(network)
    portable = network.changed(
        members={
            name: member.model_copy(update={"data": (), "state": None})
            for name, member in network.members.items()
        },
        data=network.data if generated else (),
        agents=(network.agents or generated) if generated else None,
        credentials=None,
        **{key: Path(_table_name(key, path)) for key, path in _tables(network).items()},
    )
    # A following member without a file has nothing to follow, and no rows either.
    skipped = {*generated, *(sites if network.follow else ())}
    rows = {name: _own(site) for name, site in sites.items() if name not in skipped}
    return Deployment(
        portable, rows, in_place, attachments, network.credentials, (*notes, *remarks)
    )


def _own(site: Site) -> Site:
    """Sites cut from one table share its list of levels, which tells of the other sites' rows."""

    def trimmed(column: Column) -> Column:
        if not isinstance(column, Labels):
            return column
        levels = used_levels(column)
        return Labels(column.positions(levels), levels)

    return replace(site, rows=site.rows.map(trimmed), source=site.id)


def _without_reading(network: Network) -> Network:
    """For sites whose files are on their own machines."""
    bare = {name: each.model_copy(update={"data": ()}) for name, each in network.members.items()}
    spelt_out, _ = settle(network.changed(members=bare))
    for name in spelt_out.members:
        if not network.settled and not network.members.get(name, Member()).data:
            raise BaygoError(
                f"{name} has no data: give the member `data`, the path of its file on its own "
                "machine, or give the network `data` to share out"
            )
    return spelt_out


def _models(network: Network) -> set[str]:
    """The models that need torch."""
    views = network.views.values() if isinstance(network.views, dict) else ()
    named = {network.model, *(view.model for view in views)}
    needing = {model for model in named if model and network.changed(model=model).is_neural}
    return needing | ({"mlp"} if network.algorithm == "dif-maml" else set())


def _tables(network: Network) -> dict[str, Path]:
    """Side tables, such as a stream or hypotheses, that the settings name and do not hold."""
    return {key: path for key, path in network if isinstance(path, Path) and key != "credentials"}


def _table_name(key: str, path: Path) -> str:
    return key + "".join(re.findall(r"\.\w+", path.name, re.ASCII)[-2:])


def _attachments(network: Network) -> tuple[dict[str, bytes], list[str]]:
    attached = {
        _table_name(key, path): b"" if key == "stream" else path.read_bytes()
        for key, path in _tables(network).items()
    }
    notes = []
    for model in sorted(each for each in _models(network) if ":" in each):
        module = model.partition(":")[0]
        if module.isidentifier() and (path := Path(f"{module}.py")).is_file():
            attached[path.name] = path.read_bytes()
        else:
            notes.append(f"{module} is not a file in this folder: install it where agents run.")
    return attached, notes
