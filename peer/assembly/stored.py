"""The defaults that stored work was started with, so that it resumes whatever they are today.

What cannot be read gives nothing here: it is reported where it is used.
"""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peer.beliefs.parcel import InvalidParcel
from peer.storage import read_parcel

_SETTLED = ("model", "features", "categorical", "yes_no", "classes", "levels", "settled")


@dataclass(frozen=True)
class AgentChoices:
    """Names are case-folded. `kinds` says of each column, and of the target, if it has levels."""

    model: str
    kinds: dict[str, bool]


def choices_of_agent(state: Path, target: str) -> AgentChoices | None:
    """From the checkpoints in `state`, if they are about this target."""
    for path in sorted(state.glob("checkpoint-*.safetensors")):
        with suppress(OSError, InvalidParcel, KeyError, AttributeError):
            owner = read_parcel(path).fact("owner", dict)
            name, _, kind = owner["target"].rpartition(" (")
            kinds = {
                key.removeprefix("column "): value == "categorical"
                for key, value in owner.items()
                if key.startswith("column ")
            }
            if name == target.casefold():
                return AgentChoices(owner["model"], kinds | {name: kind == "categorical)"})
    return None


def choices_of_run(folder: Path, target: str | None) -> dict[str, Any]:
    """The settings in a run.json of format 1, whose defaults were other ones."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        held = json.loads((folder / "run.json").read_bytes())
        if held["format"] == 1 and target in (None, held["target"]):
            return {key: held[key] for key in _SETTLED if key in held}
    return {}
