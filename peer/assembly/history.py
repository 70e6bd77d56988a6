"""What each agent held after each round, for learning curves: FOLDER/ID/ROUND.safetensors."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from peer.algorithms.learner import Snapshot
from peer.assembly.results import SavedPosterior
from peer.beliefs.parcel import Parcel
from peer.config.network import Network
from peer.errors import BaygoError
from peer.models.posterior import unpack_posterior
from peer.storage import file_name, read_parcel, write_parcel


@dataclass(frozen=True)
class HistoryWriter:
    folder: Path
    network: Network

    @classmethod
    def of(cls, network: Network, agent: str) -> HistoryWriter | None:
        """None for an agent that keeps no history."""
        if strangers := sorted(
            set(network.history_of or ()) - {*network.members, *network.removed}
        ):
            raise BaygoError(f"--history-of names {strangers[0]}, which is not a member")
        if network.history is None or agent not in (network.history_of or network.members):
            return None
        return cls(network.history / file_name(agent), network)

    def __call__(self, round_number: int, snapshot: Snapshot) -> None:
        saved = SavedPosterior.of(snapshot.posterior, self.network, snapshot.missing)
        parcel = saved.pack() | Parcel({"heard": list(snapshot.heard)})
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
