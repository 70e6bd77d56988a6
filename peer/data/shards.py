"""One site's clean rows in a file, by which the launcher hands each agent its own."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from pathlib import Path

import numpy as np

from peer.data.rows import Column, Labels, Rows, Site, read_terms
from peer.errors import BaygoError


def write_site(site: Site, path: Path) -> None:
    """Write a safetensors file, whole or not at all, that only its owner can read."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    arrays, described = _flatten(site.rows)
    arrays["stream"] = np.frombuffer(site.stream, np.uint8)
    source = site.rows.store.source if site.rows.store else site.source
    about = {"id": site.id, "source": source, "left_out": dict(site.left_out), **described}
    about |= {"problem": site.problem} if site.problem else {}
    try:
        # The library chooses the file's mode, so it writes inside a private folder.
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".rows-") as folder:
            draft = Path(folder, path.name)
            save_file(arrays, draft, metadata={"site": json.dumps(about)})
            draft.chmod(0o600)
            os.replace(draft, path)
    except (OSError, SafetensorError) as error:
        raise BaygoError(f"The rows of {site.id} cannot be written to {path}: {error}") from None


def read_site(path: Path) -> Site:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy") as file:
            about = json.loads(file.metadata()["site"])
            columns: list[Column] = []
            for position, levels in enumerate(about["levels"]):
                array = file.get_tensor(str(position))
                columns.append(array if levels is None else Labels(array, tuple(levels)))
            stream = file.get_tensor("stream").tobytes()
        names, roles = about["features"], about.get("roles", [])
        others = {role: columns.pop(place - len(roles)) for place, role in enumerate(roles)}
        target = columns.pop() if len(columns) > len(names) else None
        terms = read_terms(about.get("terms", ()))
        rows = Rows(dict(zip(names, columns, strict=True)), target, others, terms)
        problem = about.get("problem", "")
        return Site(about["id"], rows, about["source"], about["left_out"], stream, problem=problem)
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise BaygoError(f"{path} does not hold a site's rows: {error}") from None


def digest(rows: Rows) -> str:
    """A hash of the names, levels and values, in order."""
    arrays, described = _flatten(rows.map(_alphabetical))
    shapes = [(array.dtype.str, array.shape) for array in arrays.values()]
    content = hashlib.sha256(json.dumps([described, shapes]).encode())
    for array in arrays.values():
        content.update(array.reshape(-1).view(np.uint8).data)
    return content.hexdigest()


def _alphabetical(column: Column) -> Column:
    """The order of levels in which stored digests were made."""
    if not isinstance(column, Labels):
        return column
    levels = tuple(sorted(column.levels, key=str.casefold))
    return column if levels == column.levels else Labels(column.positions(levels), levels)


def _flatten(rows: Rows) -> tuple[dict[str, np.ndarray], dict[str, object]]:
    """Arrays named by position, and what is needed to make rows of them."""
    columns = rows.columns
    arrays = {
        str(position): np.ascontiguousarray(column.codes, dtype=np.int32)
        if isinstance(column, Labels)
        else np.ascontiguousarray(column)
        for position, column in enumerate(columns)
    }
    levels = [column.levels if isinstance(column, Labels) else None for column in columns]
    roles = {"roles": list(rows.roles)} if rows.roles else {}
    terms = {"terms": rows.terms} if rows.terms else {}
    return arrays, {"features": list(rows.features), "levels": levels, **roles, **terms}
