"""An executor that runs one job at a time, and has a thread only while it has work."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

# Longer than the gaps between the jobs of a study that is under way.
IDLE_SECONDS = 3.0


class Worker:
    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._has_thread = False

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Any thread may call it."""
        future: Future[T] = Future()
        with self._lock:
            if not self._has_thread:
                threading.Thread(target=self._run, name=self._name).start()
                self._has_thread = True
            self._jobs.put((future, work))
        return future

    def release(self) -> None:
        """Lets the thread end as soon as it has no job."""
        self._jobs.put(None)

    def _run(self) -> None:
        while True:
            if self._run_next():
                continue
            with self._lock:
                if self._jobs.empty():
                    self._has_thread = False
                    return

    def _run_next(self) -> bool:
        try:
            job = self._jobs.get(timeout=IDLE_SECONDS)
        except Empty:
            return False
        if job and job[0].set_running_or_notify_cancel():
            try:
                job[0].set_result(job[1]())
            except BaseException as error:
                job[0].set_exception(error)
        return job is not None
