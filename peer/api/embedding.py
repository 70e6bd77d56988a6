"""`peer.serve`: one agent of a real network, inside the caller's event loop."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from peer.api.result import Result
from peer.api.tables import as_table
from peer.data.rows import Rows
from peer.data.sources import read_own_rows
from peer.errors import BaygoError
from peer.options import split_commas
from peer.runtime.agent import Agent
from peer.runtime.process import prepare, state_folder, watch_file
from peer.runtime.study_runner import StudyRunner
from peer.study.files import network_file, read_settings
from peer.study.floor import Floor
from peer.study.offer import UNNAMED, SiteOffer
from peer.study.policy import Policy
from peer.study.reports import AgentReport
from peer.study.results import SavedPosterior
from peer.study.study import FOUNDING
from peer.study.used_rows import UsedRows

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class LiveAgent:
    agent: Agent
    _serving: asyncio.Task[None]
    _study: str = FOUNDING

    def study(self, name: str) -> LiveAgent:
        """The same agent, with every method about this submitted study, which must be running."""
        return replace(self, _study=self.agent.runner(name).study.name)

    def report(self) -> AgentReport:
        """What `baygo status` shows of this agent."""
        return self.agent.status(self._study)

    async def result(self) -> Result:
        """The posterior as it is now. It stays the same while the agent learns on."""
        self._check()
        posterior, report = await self.agent.posterior(self._study), self.report()
        if posterior is None:
            raise BaygoError(f"{self.agent.id} has learned from no rows yet")
        saved = SavedPosterior.of(posterior, self._runner.study.schema, report.missing)
        return Result(replace(saved, notes=report.notes, problems=report.shortfalls))

    async def settled(self) -> Result:
        """Waits until this agent has every member's data, and nothing is left for it to do.

        No agent can know that nothing more is on its way: the posterior may yet be refined.
        If rows of this site cannot count, the result is not `complete`, and its notes say why.
        """
        while True:
            self._check()
            if _is_settled(self.report()):
                result = await self.result()
                if _is_settled(self.report()):  # news may have come in between
                    return result
            await asyncio.sleep(_POLL_SECONDS)

    async def add_rows(self, data: Any, batch: str = "") -> int:
        """Returns how many rows were stored, once all are on disk. A named batch counts once."""
        self._check()
        intake = self._runner.intake
        return await asyncio.to_thread(lambda: intake.add(batch, *self._read(data))) or 0

    async def replace_rows(self, data: Any = None) -> int:
        """Makes `data`, or else the rows at hand, this site's record. Returns how many they are."""
        self._check()

        def replace_rows() -> int:
            with self._runner.intake.upload() as upload:
                if data is not None:
                    upload.add(*self._read(data))
                return self._runner.intake.replace(None if data is None else upload)

        return await asyncio.to_thread(replace_rows)

    async def withdraw(self) -> None:
        """Takes this site's rows out of every posterior, for good."""
        await asyncio.to_thread(self._runner.intake.withdraw)

    async def serve_forever(self) -> None:
        """Raises whatever stops the agent from going on."""
        await asyncio.shield(self._serving)

    @property
    def _runner(self) -> StudyRunner:
        return self.agent.runner(self._study)

    def _read(self, data: Any) -> tuple[Rows, dict[str, int]]:
        columns = self._runner.study.schema.columns
        return read_own_rows(as_table(data, columns.features), columns, self.agent.id)

    def _check(self) -> None:
        if self._serving.done():
            self._serving.result()


@asynccontextmanager
async def serve(
    network: str | PathLike[str],
    id: str,
    data: Any = None,
    *,
    state: str | PathLike[str] | None = None,
    factory: Callable[..., Any] | None = None,
    min_rows: int | None = None,
    privacy: str | None = None,
    used_rows: str | PathLike[str] | None = None,
    data_sets: Mapping[str, Any] | None = None,
    approve: str | PathLike[str] = "manual",
    allow_modules: Sequence[str] = (),
) -> AsyncIterator[LiveAgent]:
    """What `baygo agent` does, until the block is left. `data` stands in for the member's file.

    `data_sets` are further files or tables, by the names under which studies may ask for them.
    """
    path = network_file(Path(network))
    settings = read_settings(path)
    tables = {name: as_table(each, None) for name, each in (data_sets or {}).items()}
    tables |= {} if data is None else {UNNAMED: as_table(data, settings.schema.features)}
    folder = state_folder(settings, path, id) if state is None else Path(state)
    floor, network_name = Floor(min_rows, privacy), settings.network.name
    memory = UsedRows(Path(used_rows), f"{id} in {network_name}") if used_rows else UsedRows(folder)
    policy, modules = Policy.named(str(approve)), tuple(split_commas(allow_modules))
    offer = SiteOffer(id, settings, tables, policy, modules, floor, memory)
    make, _ = await asyncio.to_thread(prepare, offer, folder, factory)
    async with await asyncio.to_thread(make) as agent:
        agent.spawn(watch_file(agent, path))
        serving = asyncio.create_task(agent.serve_forever())
        try:
            yield LiveAgent(agent, serving)
        finally:
            serving.cancel()
            with suppress(asyncio.CancelledError):
                await serving


def _is_settled(report: AgentReport) -> bool:
    return not report.missing and not report.pending and report.phase in ("idle", "finished")
