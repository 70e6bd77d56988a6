"""The system's limits on a process: open files, cores, memory and threads."""

from __future__ import annotations

import errno
import os
import resource
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread

from peer.errors import BaygoError

# What a process opens whatever its task: the event loop, gRPC, its servers and its files.
_BASE_DESCRIPTORS = 32
# Python, the dynamic loader and torch give these no exception class of their own.
_OUT_OF_MEMORY = ("failed to map segment", "allocate memory", "out of memory", "bad_alloc")
_NO_THREADS = "no more threads can start: raise the limit on memory or processes (ulimit -v, -u)"
_M_ARENA_MAX = -8  # of glibc's malloc.h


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


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if all((cgroup / file).exists() for file in files):
            quota, period = " ".join((cgroup / file).read_text() for file in files).split()
            if quota.isdigit():
                return max(1, min(cores, int(quota) // int(period)))
    return cores


def spare_address_space() -> None:
    """Under `ulimit -v`, stops glibc reserving 64 MiB for each thread, here and in children."""
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        import ctypes

        os.environ["MALLOC_ARENA_MAX"] = "1"
        with suppress(AttributeError):  # not glibc
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def require_address_space(megabytes: int, task: str) -> None:
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    if cap != resource.RLIM_INFINITY and cap < megabytes << 20:
        raise BaygoError(f"{task} needs over {megabytes} MiB of memory: allow more (ulimit -v)")


def require_threads(count: int) -> None:
    """Refuses unless so many can run at once, before a library that would hang without them."""
    done, started = Event(), []
    try:
        for _ in range(count):
            (thread := Thread(target=done.wait)).start()
            started.append(thread)
    except RuntimeError:
        raise BaygoError(_NO_THREADS) from None
    finally:
        done.set()
        for thread in started:
            thread.join()


def exhausted(error: BaseException) -> str | None:
    """What to tell the user if `error`, or its cause, means that a limit has been reached."""
    text, code = str(error).lower(), getattr(error, "errno", None)
    untyped = isinstance(error, ImportError | RuntimeError | OSError)
    if code in (errno.EMFILE, errno.ENFILE):
        return "too many files are open: raise the limit (ulimit -n)"
    if isinstance(error, RuntimeError) and "can't start new thread" in text:
        return _NO_THREADS
    if isinstance(error, MemoryError) or (untyped and any(each in text for each in _OUT_OF_MEMORY)):
        return "there is not enough memory: allow more (ulimit -v), or use fewer rows or agents"
    cause = error.__cause__ or error.__context__
    return exhausted(cause) if cause else None
