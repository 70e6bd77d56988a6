"""The defaults that stored work was started with, so that it resumes whatever they are today.

A file that cannot be read is ignored here, and reported by the code that resumes from it.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from peer.beliefs.parcel import InvalidParcel
from peer.catalogue import MODELS, names_code
from peer.data.formats.opening import Source
from peer.data.sources import header_of
from peer.data.values import key
from peer.models.neural.model import PRETRAINED_KEYS
from peer.storage import read_parcel, write_atomically
from peer.study.settings import Settings, parse
from peer.study.study import Study

_CHOICES = ("model", "features", "categorical", "yes_no", "classes", "levels", "settled")
_OF_COLUMNS = ("target", "features", "categorical", "yes_no", "knots", "settled")
_FOLLOWER_FILE = "columns.json"


def with_choices_of_run(settings: Settings) -> Settings:
    """With the model and columns in a run.json of format 1, which had other defaults."""
    schema, out, held = settings.schema, settings.run.out, {}
    with suppress(OSError, ValueError, KeyError, TypeError):
        claim = json.loads((out / "run.json").read_bytes()) if out else {}
        if claim["format"] == 1 and _names_module(claim):
            settings = _as_format_1(settings)
        if claim["format"] == 1 and not schema.settled and schema.target in (None, claim["target"]):
            held = {name: claim[name] for name in _CHOICES if name in claim}
    kept = dict(parse(held).keys)
    lists = {
        name: tuple(dict.fromkeys((*kept[name], *(settings.keys.get(name) or ()))))
        for name in kept.keys() & {"categorical", "yes_no"}
    }
    return Settings(kept | settings.given() | lists) if kept else settings


def with_module_of_agent(settings: Settings, state: Path | None, factory: Any) -> Settings:
    """A module that the checkpoints in `state` did not treat as pretrained stays so."""
    owner = next(_owners(state), {}) if state and (factory or _names_module(settings.keys)) else {}
    is_plain = "parameter layout" in owner and owner.keys().isdisjoint(PRETRAINED_KEYS)
    return _as_format_1(settings) if is_plain else settings


def _names_module(keys: Mapping[str, Any]) -> bool:
    return names_code(keys.get("model") or "")


def _as_format_1(settings: Settings) -> Settings:
    return Settings({"pretrained": False}) | settings.keys


def with_choices_of_agent(
    settings: Settings, source: Source, state: Path | None
) -> tuple[Settings, bool]:
    """Those of the checkpoints in `state`; and whether these took the target for a number."""
    schema, target = settings.schema, key(settings.schema.target or "")
    if schema.settled or source is None or not (owner := state and _owner(state, target)):
        return settings, False
    if owner.get("lazy"):
        return settings, False
    categorical = {target: owner["target"].endswith("(categorical)")} | {
        name.removeprefix("column "): kind == "categorical"
        for name, kind in owner.items()
        if name.startswith("column ")
    }
    header = header_of(source, replace(schema.columns, growing=settings.streams.follow))
    names = [name for name in header if key(name) in categorical]
    kept = {
        "model": owner["model"] if owner["model"] in MODELS else None,
        "features": tuple(name for name in names if key(name) != target),
    }
    listed = (*(schema.categorical or ()), *(name for name in names if categorical[key(name)]))
    return Settings(kept | settings.given() | {"categorical": listed}), not categorical[target]


def keep_choices_of_follower(
    settings: Settings, study: Study, codings: Mapping[str, str], state: Path
) -> None:
    """What its file showed, which a later file may not. Raises OSError."""
    if settings.schema.settled and settings.learning.model:
        return
    found = {name: getattr(study.schema, name) for name in _OF_COLUMNS}
    found |= {"model": study.model.name} if study.model.name in MODELS else {}
    content = {"asked": _asked(settings), "found": found, "codings": dict(codings)}
    write_atomically(state / _FOLLOWER_FILE, json.dumps(content).encode())


def with_choices_of_follower(
    settings: Settings, state: Path | None
) -> tuple[Settings, dict[str, str]]:
    """Those that it kept, unless the settings have changed; and its site's codings."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        kept = json.loads((state / _FOLLOWER_FILE).read_bytes()) if state else {}
        if kept["asked"] == _asked(settings):
            return settings | parse(kept["found"]).keys, dict(kept["codings"])
    return settings, {}


def _asked(settings: Settings) -> str:
    names = "model", "formula", "where", "row_weights", "event", "unknown", *_OF_COLUMNS
    return json.dumps([settings.given().get(name) for name in names])


def _owner(state: Path, target: str) -> dict[str, Any] | None:
    for owner in _owners(state):
        with suppress(KeyError, AttributeError):
            if owner["model"] and owner["target"].rpartition(" (")[0] == target:
                return owner
    return None


def _owners(state: Path) -> Iterator[dict[str, Any]]:
    for path in sorted(state.glob("checkpoint-*.safetensors")):
        with suppress(OSError, InvalidParcel):
            yield read_parcel(path).fact("owner", dict)
