"""What each agent held after each round, for learning curves: FOLDER/ID/ROUND.safetensors."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from peer.algorithms.learner import Snapshot
from peer.beliefs.parcel import Parcel
from peer.data.schema import Schema
from peer.errors import BaygoError
from peer.models.posterior import unpack_posterior
from peer.storage import file_name, read_parcel, write_parcel
from peer.study.plan import Plan
from peer.study.results import SavedPosterior


@dataclass(frozen=True)
class HistoryWriter:
    folder: Path
    schema: Schema

    @classmethod
    def of(cls, plan: Plan, agent: str) -> HistoryWriter | None:
        """None for an agent that keeps no history."""
        run, network = plan.run, plan.network
        if strangers := sorted(set(run.history_of or ()) - {*network.members, *network.removed}):
            raise BaygoError(f"--history-of names {strangers[0]}, which is not a member")
        if run.history is None or agent not in (run.history_of or network.members):
            return None
        return cls(run.history / file_name(agent), plan.study.schema)

    def __call__(self, round_number: int, snapshot: Snapshot) -> None:
        saved = SavedPosterior.of(snapshot.posterior, self.schema, snapshot.missing)
        parcel = saved.without_frozen().pack() | Parcel({"heard": list(snapshot.heard)})
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # Waiting for the disk would take longer than most rounds do.
            write_parcel(self.folder / f"{round_number:06}.safetensors", parcel, durable=False)
        except OSError as error:
            raise BaygoError(f"cannot keep a history in {self.folder}: {error.strerror}") from None


def read_history(folder: Path, agent: str) -> dict[int, Snapshot]:
    """By round, in order. Raises OSError or InvalidParcel."""
    paths = (folder / file_name(agent)).glob("[0-9]*.safetensors")
    return {int(path.stem): _read(path) for path in sorted(paths, key=lambda each: int(each.stem))}


def _read(path: Path) -> Snapshot:
    parcel = read_parcel(path)
    posterior = unpack_posterior(parcel.part("posterior"))
    return Snapshot(posterior, parcel.names("heard"), parcel.names("missing"))
