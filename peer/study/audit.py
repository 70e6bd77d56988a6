"""A site's log of what it approved and released: JSON lines, in a hash chain."""

from __future__ import annotations

import fcntl
import json
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import Any

from peer.errors import BaygoError
from peer.storage import sync_folder, write_atomically

LOG, _HEAD = "audit.jsonl", "audit.head"
Entry = dict[str, Any]


class AuditLog:
    """Any thread may append. Beside the log lies its last hash, so that a lost end shows."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()

    def append(self, event: str, study: str, **facts: Any) -> None:
        """Returns once the entry is on disk. Raises OSError, and then there is no entry."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(self._folder / LOG, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        with self._lock, open(descriptor, "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            end, line = _last_line(descriptor)
            # If the log's end was cut off, chaining to the stored head keeps that detectable.
            number, previous = max(_link_in(line), head_in(self._folder), key=lambda each: each[0])
            time = datetime.now(UTC).isoformat(timespec="milliseconds")
            entry = {"number": number + 1, "time": time, "event": event, "study": study, **facts}
            entry["previous"] = previous
            entry["hash"] = _hash(entry)
            data = memoryview(f"{json.dumps(entry)}\n".encode())
            file.truncate(end)  # drops a partial line left by a crash or a full disk
            while data:
                data = data[file.write(data) :]
            os.fsync(descriptor)
            if not end:
                sync_folder(self._folder)
            with suppress(OSError):  # a head that lags behind the log is still valid
                head = json.dumps({key: entry[key] for key in ("number", "hash")})
                write_atomically(self._folder / _HEAD, head.encode(), durable=False)


def head_in(folder: Path) -> tuple[int, str]:
    try:
        return _link_in((folder / _HEAD).read_bytes())
    except OSError:
        return 0, ""


def lines_in(folder: Path) -> Iterator[bytes]:
    """The head and then the entries, as `verified` takes them."""
    yield json.dumps(dict(zip(("number", "hash"), head_in(folder), strict=True))).encode() + b"\n"
    try:
        with suppress(FileNotFoundError), (folder / LOG).open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))
    except OSError as error:
        raise BaygoError(f"cannot read {folder / LOG}: {error.strerror}") from None


def verified(lines: Iterable[bytes]) -> tuple[list[Entry], str | None]:
    """The entries that can be read, and the first sign that the log has been changed."""
    lines, entries, problems, previous = iter(lines), [], [], ""
    head = _link_in(next(lines, b""))
    for number, line in enumerate(lines, 1):
        try:
            entry = dict(json.loads(line))
        except (ValueError, TypeError, RecursionError):
            problems.append(f"line {number:,} of the log cannot be read")
            continue
        if entry.get("hash") != _hash(entry) or (head[0] == number and head[1] != entry["hash"]):
            problems.append(f"entry {number:,} has been changed")
        elif entry.get("previous") != previous or entry.get("number") != number:
            problems.append(f"an entry before line {number:,} has been changed or taken out")
        entries.append(entry)
        previous = str(entry.get("hash"))
    if len(entries) < head[0]:
        problems.append(f"the log had {head[0]:,} entries, and has {len(entries):,}")
    return entries, next(iter(problems), None)


def _hash(entry: Entry) -> str:
    content = {key: value for key, value in entry.items() if key != "hash"}
    return sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _link_in(line: bytes) -> tuple[int, str]:
    try:
        entry = json.loads(line)
        return int(entry["number"]), str(entry["hash"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return 0, ""


def _last_line(descriptor: int) -> tuple[int, bytes]:
    """Where the last whole line ends, and that line."""
    size, span = os.fstat(descriptor).st_size, 4096
    while True:
        start = max(size - span, 0)
        *lines, rest = os.pread(descriptor, span, start).split(b"\n")
        if len(lines) > 1 or not start:
            return size - len(rest), lines[-1] if lines else b""
        span *= 8
