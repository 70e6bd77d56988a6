"""`peer.connect`: the studies of a running network, their results and audit logs."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from peer.api.result import Result
from peer.errors import BaygoError
from peer.options import split_commas
from peer.report.history import History
from peer.runtime.process import state_folder
from peer.runtime.study_client import StudyClient
from peer.study.audit import LOG, Entry, lines_in, verified
from peer.study.disclosure import what_leaves
from peer.study.files import network_file, read_network, read_settings
from peer.study.outcome import Outcome
from peer.study.register import Dossier
from peer.study.settings import parse
from peer.study.study import FOUNDING
from peer.study.submission import draft
from peer.study.view import scored

T = TypeVar("T")


@dataclass(frozen=True)
class Studies:
    """Its methods block. From the event loop of `serve`, call them with `asyncio.to_thread`."""

    path: Path
    client: StudyClient

    def submit(
        self,
        name: str,
        *,
        sites: str | Sequence[str] = (),
        data_set: str | None = None,
        **options: Any,
    ) -> str:
        """`options` are those of `fit`. Returns a name that means this study and no other."""
        network = _run(self.client.newest_network()).linked(read_settings(self.path).learning.seed)
        given = {key: value for key, value in options.items() if value is not None}
        return _run(self.client.submit(draft(network, name, given, split_commas(sites), data_set)))

    def list(self) -> Sequence[dict[str, Any]]:
        return [self._described(each) for each in _run(self.client.register()).studies]

    def show(self, name: str) -> dict[str, Any]:
        """With what would leave a site, and under a site's key what holds that site up."""
        dossier, problem = _run(self.client.dossier(name)), None
        own = self.client.network.members.get(self.client.me.agent)
        if own and (own.address or own.listen):
            try:
                problem = _run(self.client.view(self.client.me.agent, dossier.reference))[0].problem
            except BaygoError as error:
                problem = str(error)
        return self._described(dossier) | {
            "leaves": what_leaves(dossier.submission),
            "problem": problem,
        }

    def approve(self, name: str) -> None:
        _run(self.client.decide(name, True))

    def reject(self, name: str, reason: str = "") -> None:
        _run(self.client.decide(name, False, reason))

    def stop(self, name: str) -> None:
        """Its result can still be fetched."""
        _run(self.client.stop(name))

    def renew(self, name: str) -> None:
        """After its submitter's key was replaced, so that it reaches members that lack it."""
        _run(self.client.renew(name))

    def result(
        self, name: str = FOUNDING, *, wait: bool = True, timeout: float | None = None
    ) -> Result:
        """Once the study has ended, or without `wait` as it stands: see `complete`."""
        return Result.of(*self.outcome(name, wait, timeout=timeout))

    def outcome(
        self, name: str, wait: bool, code: str | None = None, **options: Any
    ) -> tuple[Outcome, History]:
        """`options` are `timeout`, `out`, and `test`: rows to score on, with the model's `code`."""
        run, history = parse(options).run, History()
        outcome = _run(self.client.outcome(name, run, wait, history.record))
        seconds = max([outcome.seconds, *(each.seconds for each in history.moments)])
        return scored(replace(outcome, seconds=seconds), code), history

    def audit(self, state: str | PathLike[str] | None = None) -> tuple[Sequence[Entry], str | None]:
        """The site's entries, and the first sign that its log has been changed, if there is one.

        They come from its agent, or else from its folder `state`.
        """
        if not (site := self.client.id or self.client.me.agent):
            raise BaygoError("say whose audit log to read, with --id")
        folder = Path(state or state_folder(read_settings(self.path), self.path, site))
        try:
            if state is None:
                return verified(_run(self.client.audit(site)))
        except BaygoError as error:
            if not (folder / LOG).exists():
                raise BaygoError(
                    f"{error}. Without its agent, give its folder as --state"
                ) from None
        if not folder.is_dir():
            raise BaygoError(f"there is no state folder {folder}")
        return verified(lines_in(folder))

    def _described(self, dossier: Dossier) -> dict[str, Any]:
        study, removed = dossier.submission, self.client.network.removed
        (state, why), declined = dossier.state(removed), dossier.declined(removed)
        sites = {
            site: f"takes no part: {declined[site]}"
            if site in declined
            else f"approved by {decision.by}"
            if (decision := dossier.decisions.get(site))
            else "has not decided"
            for site in study.sites
        }
        return {
            "name": study.name,
            "hash": dossier.id,
            "submitter": str(dossier.submitter),
            "submitted": study.time.isoformat(timespec="seconds"),
            "state": state,
            "why": why,
            "needs_renewal": dossier.needs_renewal,
            "data_set": study.data_set,
            "options": study.options | study.tables,
            "sites": sites,
        }


def connect(
    network: str | PathLike[str], id: str | None = None, *, insecure: bool = False
) -> Studies:
    """With the key of the member `id`, or else with the operator's or the only one at hand."""
    path = network_file(Path(network).expanduser())
    return Studies(
        path, StudyClient(read_network(path, {"insecure": True} if insecure else {}), id)
    )


def _run(work: Coroutine[Any, Any, T]) -> T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(work)
    with ThreadPoolExecutor(1) as pool:  # a notebook's thread has a loop already
        return pool.submit(asyncio.run, work).result()
