"""An agent's state folder: its last two checkpoints, and a lock against a second agent."""

from __future__ import annotations

import errno
import fcntl
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path

from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.errors import BaygoError
from peer.runtime.migration import upgraded
from peer.storage import NewerFormat, read_versioned, write_parcel

log = logging.getLogger(__name__)


class Checkpoints:
    """Files are ordered by number and not by time, since a device's clock can go back."""

    def __init__(self, folder: Path, agent: str, specification: str) -> None:
        self.folder = folder
        self.problem: str | None = None  # why the last save failed
        self.failures = 0
        self._agent = agent
        self._owner = {**json.loads(specification), "agent": agent}
        # Codings may change as the site's rows grow. The records serve any kind of site effects.
        for key in ("codings", "site_effects", "cluster_errors"):
            self._owner.pop(key, None)
        self._good: Path | None = None
        self._lock: int | None = None
        try:
            self._claim()
        except BlockingIOError:
            raise BaygoError(
                f"{agent} is running already: its state folder {folder} is in use"
            ) from None
        except OSError as error:
            # On a full disk the agent takes part all the same, and each save tries again.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise BaygoError(f"cannot keep state in {folder}: {error.strerror}") from None

    def _claim(self) -> None:
        """Makes and locks the folder, also after it has been deleted under a running agent."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._lock is not None and os.path.samestat(os.fstat(self._lock), self.folder.stat()):
            return
        self.close()
        self._lock = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
        self._lock = None

    def restore(self, into: Callable[[Parcel], None]) -> bool:
        """From the newest checkpoint that is whole. Returns whether there was one."""
        for _, path in sorted(self._stored().items(), reverse=True):
            try:
                checkpoint = upgraded(*read_versioned(path))
                self._check_owner(checkpoint.fact("owner", dict))
                into(checkpoint)
            except NewerFormat as error:
                raise BaygoError(f"cannot use {path}: {error}") from None
            except OSError as error:
                raise BaygoError(f"cannot read {path}: {error.strerror or error}") from None
            except InvalidParcel as error:
                log.warning("%s passes over the checkpoint %s: %s", self._agent, path, error)
            else:
                self._good = path
                return True
        return False

    def save(self, state: Parcel) -> None:
        """A failure leaves the older checkpoints as they were, and is told through `problem`."""
        try:
            self._claim()
            stored = self._stored()
            path = self.folder / f"checkpoint-{max(stored, default=0) + 1}.safetensors"
            write_parcel(path, state | Parcel({"owner": self._owner}))
            for old in set(stored.values()) - {self._good}:
                old.unlink()
        except OSError as error:
            problem = f"{self._agent} cannot save its state in {self.folder}: {error.strerror}"
            if problem != self.problem:
                log.warning(problem)
            self.problem, self.failures = problem, self.failures + 1
        else:
            self._good, self.problem = path, None

    def discard(self) -> None:
        for path in self._stored().values():
            path.unlink()

    def _stored(self) -> dict[int, Path]:
        paths = {
            path.stem.partition("-")[2]: path
            for path in self.folder.glob("checkpoint-*.safetensors")
        }
        return {int(number): path for number, path in paths.items() if number.isdecimal()}

    def _check_owner(self, owner: dict[str, object]) -> None:
        keys = sorted(owner.keys() | self._owner.keys())
        if differing := [key for key in keys if owner.get(key) != self._owner.get(key)]:
            raise BaygoError(
                f"{self.folder} holds the state of an agent with another {', '.join(differing)}; "
                "move it away, or give this agent another state folder"
            )
