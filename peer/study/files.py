"""Reading and writing the network file."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from peer.errors import BaygoError
from peer.graph.topologies import is_named
from peer.membership.network import Network
from peer.options import NAMED_SOURCES, Options
from peer.storage import write_atomically
from peer.study.settings import Settings, parse

FILE_NAME = "network.toml"
_MOST_BYTES = 16 << 20


def is_network_file(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".toml" or os.path.isfile(Path(path, FILE_NAME))


def network_file(path: str | Path) -> Path:
    """`path` itself, or the network file in that folder."""
    return Path(path, FILE_NAME) if os.path.isdir(path) else Path(path)


def read_settings(path: str | Path, options: Mapping[str, Any] | None = None) -> Settings:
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
    written = parse({"credentials": "credentials", **keys}, f"{path}: ", path.parent)
    return written | parse(options or {}).keys


def read_network(path: str | Path, options: Mapping[str, Any] | None = None) -> Network:
    """For the commands that need members."""
    network = read_settings(path, options).network
    if not network.members:
        raise BaygoError(f"{path} lists no members: `baygo init` writes a file that does")
    return network


def write_settings(settings: Settings, path: Path) -> None:
    write_atomically(path, settings_text(settings, path.parent).encode(), mode=0o644)


def settings_text(settings: Settings, folder: Path) -> str:
    """The file to be stored in `folder`. Paths inside that folder are relative, so it can move."""
    import tomli_w

    def portable(path: Path) -> str:
        whole, home = Path(os.path.abspath(path)), os.path.abspath(folder)
        if not whole.is_relative_to(home):
            return str(whole)
        inside = str(whole.relative_to(home))
        return f"./{inside}" if inside in NAMED_SOURCES or is_named(inside) else inside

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

    keys = with_paths(settings.given())
    keys["members"] = {n: with_paths(each.given()) for n, each in settings.network.members.items()}
    return tomli_w.dumps(plain({"format": settings.network.format, **keys}, portable))


def plain(value: Any, spell: Callable[[Path], str] = str) -> Any:
    """Settings as the values that TOML and JSON have."""
    if isinstance(value, Options):
        value = value.given()
    if isinstance(value, Mapping):
        return {name: plain(each, spell) for name, each in value.items()}
    if isinstance(value, tuple | list):
        return [plain(each, spell) for each in value]
    return spell(value) if isinstance(value, Path) else value
