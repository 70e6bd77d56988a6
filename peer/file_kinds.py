"""What a file or folder is, for a message to a user who took it for a result."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path

_LIVE = "To ask a running agent, give `baygo predict` its network file and --id"
_BY_BEGINNING = {
    b"SQLite format 3": f"a database, such as an agent's added rows. {_LIVE}",
    b"-----BEGIN": "a certificate or a key",
    b"<!doctype html": "a web page, such as the report of a result",
    b"PAR1": "a Parquet table. The result comes first, and the new rows second",
    b"PK\x03\x04": "a zip archive, such as a workbook or a file of torch's",
}


def kind_of(path: Path) -> str | None:
    """None for what looks like a saved result, which is then damaged."""
    if path.is_dir():
        if any(path.glob("checkpoint-*")) or any(path.glob("*/checkpoint-*")):
            return f"a folder of checkpoints, from which agents resume. {_LIVE}"
        if (path / "run.json").exists():
            return "the folder of a run that has not ended: run it again to resume"
        return "a folder with no result.json"
    with path.open("rb") as file:
        head = file.read(64)
    if head[8:9] == b"{":
        return _kind_of_tensors(path)
    for beginning, kind in _BY_BEGINNING.items():
        if head.startswith(beginning):
            return kind
    if path.suffix == ".safetensors":
        return None
    if not head:
        return "empty"
    by_name = {".toml": f"a network file. {_LIVE}", ".json": "JSON, and not a result.json"}
    table = "text, such as a table. The result comes first, and the new rows second"
    return by_name.get(path.suffix.lower(), "of no known kind" if b"\0" in head else table)


def _kind_of_tensors(path: Path) -> str | None:
    from safetensors import SafetensorError, safe_open

    with suppress(SafetensorError, ValueError, TypeError), safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
        if "site" in metadata:
            return "a site's rows"
        if "facts" not in metadata:
            return "a file of tensors from another program"
        if "owner" in json.loads(metadata["facts"]):
            return f"a checkpoint, from which an agent resumes. {_LIVE}"
    return None
