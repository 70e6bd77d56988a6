"""Generated files, and a folder that is safe to write them into."""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from hashlib import file_digest
from importlib.resources import files
from pathlib import Path

from peer.data.rows import Site
from peer.data.shards import write_site
from peer.errors import BaygoError
from peer.storage import write_atomically

HEADER = "# Written by `baygo deploy`, which overwrites this file.\n"

_Listing = Mapping[str, str | None]


@dataclass(frozen=True)
class File:
    content: str | bytes | Site | Path  # a path is copied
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
    """Returns notes on the files of an earlier run that are no longer needed."""
    # What was written, with each file's hash, so that a user's files are told from ours. It is
    # JSON without that suffix, since kubectl applies every such file of a folder, hidden or not.
    listing = folder / f".{Path(output.mark).stem}-files"
    earlier = _read_listing(listing)
    _check_room(output, folder, earlier)
    notes = _delete_outdated(folder, {n: h for n, h in earlier.items() if n not in output.files})
    folder.mkdir(parents=True, exist_ok=True)
    # The names and the mark first, so that a run which is cut short can be repeated.
    _write_listing(listing, {name: earlier.get(name) for name in output.files})
    for name in output.private:
        (folder / name).mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / name).chmod(0o700)
    for name in sorted(output.files, key=lambda name: name != output.mark):
        path, file = folder / name, output.files[name]
        _make_folders(folder, Path(name).parent)
        if isinstance(content := file.content, Site):
            write_site(content, path)
        elif isinstance(content, Path):
            shutil.copyfile(content, path)
        else:
            _write(path, content.encode() if isinstance(content, str) else content, file.mode)
        path.chmod(file.mode)
    _write_listing(listing, {name: hash_of(folder / name) for name in output.files})
    return notes


def _check_room(output: Output, folder: Path, earlier: _Listing) -> None:
    mark = folder / output.mark
    is_marked = mark.is_file() and mark.read_bytes().startswith(HEADER.encode())
    # A folder that came through version control may lack its listing.
    ours = (earlier or output.files) if is_marked else ()
    for name in sorted(output.files):
        if name not in ours and (folder / name).exists():
            raise BaygoError(
                f"{folder / name} exists, and is not the work of this command: "
                "move it, or name another folder with --out"
            )


def _delete_outdated(folder: Path, outdated: _Listing) -> list[str]:
    """Such as a removed member's key and rows, unless they have been changed since."""
    present = sorted(name for name in outdated if _is_in(folder, name))
    deleted = [name for name in present if hash_of(folder / name) == outdated[name]]
    for name in deleted:
        (folder / name).unlink()
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (folder / parent).rmdir()
    fates = {
        "Deleted what is no longer needed": deleted,
        "No longer needed, but changed since it was written, and so kept": sorted(
            set(present).difference(deleted)
        ),
    }
    return [f"{fate}: {', '.join(names):.500}" for fate, names in fates.items() if names]


def _read_listing(path: Path) -> _Listing:
    try:
        return {**json.loads(path.read_bytes())} if path.exists() else {}
    except (ValueError, TypeError):
        raise BaygoError(f"{path} is damaged: name another folder with --out") from None


def _write_listing(path: Path, listing: _Listing) -> None:
    write_atomically(path, json.dumps(listing, indent=0, sort_keys=True).encode())


def hash_of(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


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
