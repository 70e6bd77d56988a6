"""Generated files: YAML made from data, and a folder that is safe to write them into."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from peer.data.rows import Site
from peer.data.shards import write_site
from peer.errors import BaygoError
from peer.storage import write_atomically

HEADER = "# Written by `baygo deploy`, which overwrites this file.\n"


@dataclass(frozen=True)
class File:
    content: str | bytes | Site
    mode: int = 0o644


@dataclass(frozen=True)
class Output:
    """Paths are relative. `mark` begins with HEADER, by which a later run knows the folder."""

    files: Mapping[str, File]
    mark: str
    private: tuple[str, ...] = ()  # folders that only their owner may enter
    notes: tuple[str, ...] = ()


def template(name: str) -> str:
    return (files("peer.provision") / "templates" / name).read_text(encoding="utf-8")


def under(folder: str, named: Mapping[str, File]) -> dict[str, File]:
    return {f"{folder}/{path}": file for path, file in named.items()}


def write_output(output: Output, folder: Path) -> None:
    mark = folder / output.mark
    if not (mark.is_file() and mark.read_bytes().startswith(HEADER.encode())):
        for name in sorted(output.files):
            if (folder / name).exists():
                raise BaygoError(
                    f"{folder / name} exists, and is not the work of this command: "
                    "name another folder with --out"
                )
    for name in output.private:
        (folder / name).mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / name).chmod(0o700)
    # The mark first, so that a run which is cut short can be repeated.
    for name in sorted(output.files, key=lambda name: name != output.mark):
        path, file = folder / name, output.files[name]
        _make_folders(folder, Path(name).parent)
        if isinstance(content := file.content, Site):
            write_site(content, path)
        else:
            _write(path, content.encode() if isinstance(content, str) else content, file.mode)
        path.chmod(file.mode)


def _write(path: Path, content: bytes, mode: int) -> None:
    """Syncing each of some hundred files is slow, so only one that may be in use is replaced so."""
    if not path.exists():
        path.touch(0o600)
        path.write_bytes(content)
    elif path.read_bytes() != content:
        write_atomically(path, content, mode)


def _make_folders(top: Path, inner: Path) -> None:
    """Whatever the umask, since a container reads them as another user."""
    top.mkdir(parents=True, exist_ok=True)
    for part in reversed((inner, *inner.parents)):
        if not (top / part).exists():
            (top / part).mkdir()
            (top / part).chmod(0o755)


class Inherited(dict[str, Any]):
    """Written once. A mapping takes over its entries by holding it under the key MERGE."""


class _MergeKey(str):
    pass


MERGE = _MergeKey("<<")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return not isinstance(data, Inherited)

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)


def _text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    # PyYAML leaves y, n, 1e3 and 0o7 bare, and Go's readers take them for truths and numbers.
    quoted = re.fullmatch(r"[yYnN]|[-+]?[.0-9][\w.+-]*", text)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, "'" if quoted else None)


_Dumper.add_representer(str, _text)
_Dumper.add_representer(Inherited, _Dumper.represent_dict)
_Dumper.add_representer(
    _MergeKey, lambda dumper, key: dumper.represent_scalar("tag:yaml.org,2002:merge", str(key))
)


def yaml_file(*documents: Mapping[str, Any], mode: int = 0o644, preface: str = "") -> File:
    text = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000, allow_unicode=True)
    return File(HEADER + preface + text, mode)


def without_expansion(text: str) -> str:
    """Compose, Kubernetes and systemd all expand `$`, and all read `$$` as the sign itself."""
    return text.replace("$", "$$")
