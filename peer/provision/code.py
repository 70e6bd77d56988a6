"""The user's own code, as it travels to the agents: its files and its requirements."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from peer.catalogue import names_code
from peer.errors import BaygoError
from peer.provision.output import File, hash_of, under

FOLDER, REQUIREMENTS = "job", "job-requirements.txt"
# A requirement that names another file or folder of this machine.
_LOCAL = re.compile(r"\s*(-[rce]|--(requirement|constraint|editable)|[./~]|.*\bfile:).*")


@dataclass(frozen=True)
class Code:
    """`paths` are relative to the current folder, from which `baygo` imports a model too."""

    paths: tuple[Path, ...] = ()
    requirements: str = ""
    notes: Sequence[str] = field(default=(), compare=False)

    def files(self) -> dict[str, File]:
        own = under(FOLDER, {path.as_posix(): File(path) for path in self.paths})
        return own | ({REQUIREMENTS: File(self.requirements)} if self.requirements else {})

    @property
    def digest(self) -> str:
        hashes = [(path.as_posix(), hash_of(path)) for path in self.paths]
        return sha256(ascii((hashes, self.requirements)).encode()).hexdigest()[:12]


def gather(
    models: Collection[str],
    requirements: Path | None,
    included: Sequence[Path],
    private: Mapping[Path, str],
) -> Code:
    """Of a package only the Python files go unasked: every site gets all that is gathered.

    `private` says what each path is that must reach no other site.
    """
    named = sorted({re.split("[.:]", each)[0] for each in models if names_code(each)})
    paths, waiting = set[Path](), list(named)
    while waiting:
        for path in set(_sources(waiting.pop())) - paths:
            paths.add(path)
            waiting += _imports(path)
    for path in included:
        inside = Path(os.path.relpath(path))
        if inside.parts[:1] == ("..",) or not path.exists():
            raise BaygoError(f"--include takes a file or folder within the current one, not {path}")
        for own, what in private.items():
            ours, theirs = path.resolve(), own.resolve()
            if theirs.is_relative_to(ours) or ours.is_relative_to(theirs):
                raise BaygoError(f"--include {path} would hand {what} to every site")
        paths.update(_files(inside))
    if requirements is None and named and Path("requirements.txt").is_file():
        requirements = Path("requirements.txt")
    notes = [
        f"{name} is not in this folder: --requirements must name a file that installs it."
        for name in named
        if not (requirements or any(_sources(name)))
    ]
    if carried := [*sorted({path.parts[0] for path in paths}), *filter(None, [requirements])]:
        notes.append(f"Every agent gets {', '.join(map(str, carried)):.500}.")
    return Code(tuple(sorted(paths)), _read(requirements) if requirements else "", notes)


def _sources(module: str) -> Iterator[Path]:
    if module.isidentifier() and module != "peer":
        found = (*_files(Path(f"{module}.py")), *_files(Path(module)))
        yield from (path for path in found if path.suffix == ".py")


def _files(top: Path) -> Iterator[Path]:
    """Without hidden ones, and without what Python has compiled."""
    yield from [top] * top.is_file()
    for path in top.rglob("*"):
        parts = path.relative_to(top).parts
        if path.is_file() and not any(each.startswith((".", "__pycache__")) for each in parts):
            yield path


def _imports(path: Path) -> Iterator[str]:
    """The top-level names that it imports."""
    try:
        tree = ast.parse(path.read_bytes(), path)
    except (SyntaxError, ValueError) as error:
        raise BaygoError(f"{path} is not valid Python: {error}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name.partition(".")[0] for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _read(requirements: Path) -> str:
    content = requirements.read_bytes()
    # As `pip freeze >` writes it in PowerShell.
    is_wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    lines = content.decode("utf-16" if is_wide else "utf-8-sig", "replace").splitlines()
    lines = [line for line in lines if not re.match(r"\s*baygo(?![\w.-])", line, re.IGNORECASE)]
    for line in lines:
        if _LOCAL.fullmatch(line.partition("#")[0]):
            raise BaygoError(
                f"{requirements} has {line.strip()!r:.200}, which agents cannot reach: give "
                "--requirements a file that lists only packages"
            )
    return "".join(f"{line}\n" for line in lines)
