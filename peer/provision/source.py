"""A copy of this installation as a project that pip can build, for an image or a device."""

from __future__ import annotations

import re
from importlib.metadata import distribution
from io import BytesIO
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import tomli_w

from peer.provision.code import FOLDER, REQUIREMENTS, Code
from peer.provision.output import File, template

PACKAGE = Path(__file__).resolve().parents[1]
_JOB_REQUIREMENTS = f"""
COPY {REQUIREMENTS} ./
RUN pip install --no-cache-dir --prefer-binary -r requirements.txt -r {REQUIREMENTS}
"""
_JOB = f"\nCOPY {FOLDER} /opt/job\n"


def is_checkout(folder: Path) -> bool:
    return folder.resolve() == PACKAGE.parent and (folder / "pyproject.toml").is_file()


def source_files() -> dict[str, File]:
    """A wheel holds no pyproject.toml, so one is made from what the installation records."""
    installed = distribution("baygo")
    groups: dict[str, list[str]] = {}
    for line in installed.requires or ():
        extra = re.search(r"""\s*;\s*extra == ["'](\w+)["']$""", line)
        requirement = line[: extra.start()] if extra else line
        groups.setdefault(extra[1] if extra else "", []).append(requirement)
    project = {
        "build-system": {"requires": ["setuptools>=77"], "build-backend": "setuptools.build_meta"},
        "project": {
            "name": installed.name,
            "version": installed.version,
            "requires-python": installed.metadata["Requires-Python"],
            "dependencies": groups[""],
            "optional-dependencies": {"neural": groups["neural"]},
            "scripts": {entry.name: entry.value for entry in installed.entry_points},
        },
        "tool": {
            "setuptools": {
                "packages": {"find": {"include": ["peer*"]}},
                "package-data": {"peer": ["**/*"]},
            }
        },
    }
    package = {
        f"peer/{path.relative_to(PACKAGE).as_posix()}": File(path.read_bytes())
        for path in sorted(PACKAGE.rglob("*"))
        if path.is_file() and "__pycache__" not in path.relative_to(PACKAGE).parts
    }
    return {
        "pyproject.toml": File(tomli_w.dumps(project)),
        "README.md": File(f"{installed.metadata['Summary']}\n"),
        **package,
    }


def source_archive() -> File:
    with ZipFile(buffer := BytesIO(), "w") as archive:
        for name, file in source_files().items():
            assert isinstance(file.content, str | bytes)
            archive.writestr(ZipInfo(f"baygo/{name}"), file.content, ZIP_DEFLATED)
    return File(buffer.getvalue())


def build_context(code: Code) -> dict[str, File]:
    steps = _JOB_REQUIREMENTS * bool(code.requirements) + _JOB * bool(code.paths)
    recipe = template("Dockerfile").replace("\nUSER ", f"{steps}\nUSER ")
    recipe = recipe.replace("PYTHONPATH=", "PYTHONPATH=/opt/job:") if code.paths else recipe
    return {"Dockerfile": File(recipe), **source_files(), **code.files()}
