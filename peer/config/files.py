"""Reading and writing the network file."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from peer.config.members import Edge, Member
from peer.config.network import Network
from peer.config.section import NAMED_SOURCES
from peer.errors import BaygoError
from peer.graph.topologies import is_named
from peer.storage import write_atomically

FILE_NAME = "network.toml"
_MOST_BYTES = 16 << 20


def is_network_file(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".toml" or os.path.isfile(Path(path, FILE_NAME))


def network_file(path: str | Path) -> Path:
    """`path` itself, or the network file in that folder."""
    return Path(path, FILE_NAME) if os.path.isdir(path) else Path(path)


def read_network(path: str | Path, options: Mapping[str, Any] | None = None) -> Network:
    """`options` override the file's keys. Credentials and state default to folders beside it."""
    path = network_file(path)
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise BaygoError(
                f"{path} is over {_MOST_BYTES >> 20} MiB, the limit for a network file"
            )
        keys = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise BaygoError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BaygoError(f"{path} is not TOML in UTF-8: {error}") from None
    # An option may be copied into the file as it is typed.
    keys = {key.replace("-", "_"): value for key, value in keys.items()}
    network = _validate({"credentials": "credentials", **keys}, f"{path}: ", path.parent)
    given = from_options(options or {})
    return network.changed(**{key: getattr(given, key) for key in given.model_fields_set})


def read_with_members(path: str | Path, options: Mapping[str, Any] | None = None) -> Network:
    network = read_network(path, options)
    if not network.members:
        raise BaygoError(f"{path} lists no members: `baygo init` writes a file that does")
    return network


def from_options(options: Mapping[str, Any]) -> Network:
    return _validate(options, "", Path())


def with_member(network: Network, name: str, changes: Mapping[str, Any]) -> Network:
    """With that member added or changed. `changes` are checked as options are."""
    known = network.members.get(name, Member()).model_dump(exclude_defaults=True)
    try:
        member = from_options({"members": {name: {**known, **changes}}}).members[name]
    except BaygoError as error:
        raise BaygoError(str(error).replace("--members", name, 1)) from None
    return network.changed(members={**network.members, name: member})


def _validate(keys: Mapping[str, Any], where: str, folder: Path) -> Network:
    try:
        return Network.model_validate(keys, context={"folder": folder})
    except ValidationError as invalid:
        error = invalid.errors()[-1]
    place = [str(part) for part in error["loc"] if "[" not in str(part)]
    name = ".".join(place) if where else "--" + "".join(place[:1]).replace("_", "-")
    if error["type"] == "extra_forbidden":
        known = [*Network.model_fields, *Member.model_fields, *Edge.model_fields]
        near = get_close_matches(place[-1].lower(), known, n=1)
        hint = f"; did you mean {near[0]}?" if near else ""
        if near == place[-1:]:
            hint = f"; {near[0]} belongs " + ("above the tables" if place[1:] else "in a table")
        raise BaygoError(f"{where}unknown key {'.'.join(place)}{hint}")
    message = error["msg"].removeprefix("Value error, ")
    found = f", not {error['input']!r:.100}" if message.startswith("Input should") else ""
    raise BaygoError(f"{where}{name + ': ' if place else ''}{message}{found}")


def write_network(network: Network, path: Path) -> None:
    write_atomically(path, network_text(network, path.parent).encode(), mode=0o644)


def network_text(network: Network, folder: Path) -> str:
    """The file to be stored in `folder`. Paths inside that folder are relative, so it can move."""
    import tomli_w

    def portable(path: str | Path) -> str:
        whole, home = Path(os.path.abspath(path)), os.path.abspath(folder)
        if not whole.is_relative_to(home):
            return str(whole)
        inside = str(whole.relative_to(home))
        return f"./{inside}" if inside in NAMED_SOURCES or is_named(inside) else inside

    def written(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: written(each) for name, each in value.items()}
        if isinstance(value, tuple | list):
            return [written(each) for each in value]
        return portable(value) if isinstance(value, Path) else value

    def with_paths(keys: dict[str, Any]) -> dict[str, Any]:
        def source(name: str) -> str | Path:
            return name if name in NAMED_SOURCES else Path(name)

        if "data" in keys:
            keys["data"] = [source(name) for name in keys["data"]]
        if "test" in keys:
            keys["test"] = source(keys["test"])
        if "graph" in keys and not is_named(keys["graph"]):
            keys["graph"] = Path(keys["graph"])
        return keys

    keys = with_paths(network.model_dump(exclude_defaults=True))
    keys["members"] = {name: with_paths(each) for name, each in keys.get("members", {}).items()}
    return tomli_w.dumps(written({"format": network.format, **keys}))
