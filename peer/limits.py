"""The system's limits on a process: open files, memory and threads."""

from __future__ import annotations

import errno
import resource
from contextlib import suppress

from peer.errors import BaygoError

# What a process opens whatever its task: the event loop, gRPC, its servers and its files.
_BASE_DESCRIPTORS = 32
# Python, the dynamic loader and torch give these no exception class of their own.
_OUT_OF_MEMORY = ("failed to map segment", "allocate memory", "out of memory", "bad_alloc")


def raise_descriptor_limit(count: int) -> int:
    """Makes room for `count` more open files, as far as is allowed. Returns how many fit."""
    (soft, hard), wanted = resource.getrlimit(resource.RLIMIT_NOFILE), count + _BASE_DESCRIPTORS
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return count
    # macOS has a further limit, below its hard one.
    with suppress(ValueError, OSError):
        most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _BASE_DESCRIPTORS


def reserve_descriptors(needed: int, task: str, wanted: int = 0) -> int:
    """Like `raise_descriptor_limit`, but refuses `task` if fewer than `needed` fit."""
    if (room := raise_descriptor_limit(max(needed, wanted))) < needed:
        raise BaygoError(
            f"{task} needs {needed + _BASE_DESCRIPTORS:,} open files, and the system allows "
            f"{room + _BASE_DESCRIPTORS:,}: raise the hard limit (ulimit -Hn, or LimitNOFILE)"
        )
    return room


def exhausted(error: BaseException) -> str | None:
    """What to tell the user if `error`, or its cause, means that a limit has been reached."""
    text, code = str(error).lower(), getattr(error, "errno", None)
    untyped = isinstance(error, ImportError | RuntimeError | OSError)
    if code in (errno.EMFILE, errno.ENFILE):
        return "too many files are open: raise the limit (ulimit -n)"
    if isinstance(error, RuntimeError) and "can't start new thread" in text:
        return (
            "no more threads can start: raise the limit on memory or on processes (ulimit -v, -u)"
        )
    if isinstance(error, MemoryError) or (untyped and any(each in text for each in _OUT_OF_MEMORY)):
        return "there is not enough memory: allow more (ulimit -v), or use fewer rows or agents"
    cause = error.__cause__ or error.__context__
    return exhausted(cause) if cause else None
