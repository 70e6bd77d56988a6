"""Generated files, and a folder that is safe to write them into."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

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


def write_output(output: Output, folder: Path) -> list[str]:
    """Returns the files of an earlier run that it has deleted."""
    mark = folder / output.mark
    if not (mark.is_file() and mark.read_bytes().startswith(HEADER.encode())):
        for name in sorted(output.files):
            if (folder / name).exists():
                raise BaygoError(
                    f"{folder / name} exists, and is not the work of this command: "
                    "name another folder with --out"
                )
    deleted = _delete_outdated(output, folder)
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
    return deleted


def _delete_outdated(output: Output, folder: Path) -> list[str]:
    """Such as a removed member's key and rows. A list of what was written spares users' files."""
    listing = folder / f".{Path(output.mark).stem}-files.json"
    try:
        earlier = set(json.loads(listing.read_bytes())) if listing.exists() else set()
        outdated = sorted(name for name in earlier - output.files.keys() if _is_in(folder, name))
    except (ValueError, TypeError):
        raise BaygoError(f"{listing} is damaged: name another folder with --out") from None
    for name in outdated:
        (folder / name).unlink()
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (folder / parent).rmdir()
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(listing, json.dumps(sorted(output.files), indent=0).encode(), 0o644)
    return outdated


def _is_in(folder: Path, name: str) -> bool:
    return (folder / name).is_file() and (folder / name).resolve().is_relative_to(folder.resolve())


def _write(path: Path, content: bytes, mode: int) -> None:
    """Syncing each of some hundred files is slow, so only one that may be in use is replaced so."""
    if not path.exists():
        path.touch(0o600)
        path.write_bytes(content)
    elif path.read_bytes() != content:
        write_atomically(path, content, mode)


def _make_folders(top: Path, inner: Path) -> None:
    """Whatever the umask, since a container reads them as another user."""
    for part in reversed((inner, *inner.parents)):
        if not (top / part).exists():
            (top / part).mkdir()
            (top / part).chmod(0o755)


def without_expansion(text: str) -> str:
    """Compose, Kubernetes and systemd all expand `$`, and all read `$$` as the sign itself."""
    return text.replace("$", "$$")
