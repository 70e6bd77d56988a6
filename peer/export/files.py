"""Writing a result in the format that the file's name asks for."""

from __future__ import annotations

import json
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from peer.beliefs.parcel import InvalidParcel
from peer.data.formats.opening import Source
from peer.errors import BaygoError
from peer.models.neural.fitted import Fitted
from peer.models.point.linear import LinearPoint
from peer.models.regression import RegressionPosterior
from peer.storage import read_parcel, write_atomically, writing
from peer.study.results import SavedPosterior

ONNX, STATE_DICT = ".onnx", ".safetensors"


def check_name(path: Path) -> None:
    if path.suffix.lower() not in (ONNX, STATE_DICT):
        raise BaygoError(f"name the file *{ONNX}, or *{STATE_DICT} for a state_dict, not {path}")
    if path.suffix.lower() == ONNX and find_spec("onnx") is None:
        raise BaygoError("ONNX needs an extra: pip install 'baygo[export]'")
    with suppress(OSError, InvalidParcel):
        read_parcel(path)
        raise BaygoError(f"{path} is a saved posterior or other work of BayGO's: give another name")


def export(saved: SavedPosterior, path: Path, example: Source | None = None) -> list[str]:
    """Returns what the user should know of the file. Raises BaygoError."""
    check_name(path)
    posterior = saved.posterior
    if not isinstance(posterior, RegressionPosterior | LinearPoint | Fitted):
        raise BaygoError("only a regression or a neural model can be exported, and this is neither")
    if isinstance(posterior, Fitted) and find_spec("torch") is None:
        raise BaygoError("a neural model's export needs torch: pip install 'baygo[neural]'")
    if path.suffix.lower() == ONNX:
        content, notes = _onnx(saved, example)
    elif isinstance(posterior, Fitted):
        from peer.export.networks import state_dict

        content, notes = state_dict(posterior, _metadata(saved))
    else:
        raise BaygoError(f"a regression has no state_dict: name the file *{ONNX}")
    with writing(path):
        write_atomically(path, content, 0o644)
    if saved.sites and not saved.site:
        notes.append("It predicts as at a new site: --id chooses a site's own intercept.")
    return [*saved.notes, *notes, *_shortfalls(saved)]


def _onnx(saved: SavedPosterior, example: Source | None) -> tuple[bytes, list[str]]:
    from google.protobuf.message import EncodeError

    from peer.export.graph import Graph
    from peer.export.inputs import Inputs
    from peer.export.regressions import put_point, put_regression

    posterior, graph = saved.posterior, Graph()
    inputs = Inputs(graph, saved.columns, getattr(posterior, "knots", None))
    if isinstance(posterior, RegressionPosterior):
        put_regression(posterior, inputs, saved.site, saved.sites)
    elif isinstance(posterior, LinearPoint):
        put_point(posterior, inputs)
    elif isinstance(posterior, Fitted):
        from peer.export.networks import example_batch, put_network

        put_network(posterior, inputs, example_batch(posterior, example, saved.columns.target))
    try:
        model = graph.model(_metadata(saved, levels=inputs.levels))
        content = model.SerializeToString()
    except EncodeError:
        raise BaygoError(f"an ONNX file holds 2 GB at most: name the file *{STATE_DICT}") from None
    taken, given = (", ".join(v.name for v in each) for each in (graph.inputs, model.graph.output))
    return content, [f"It takes {taken[:500]}, and gives {given}."]


def _metadata(saved: SavedPosterior, **more: Any) -> dict[str, str]:
    encoding = saved.posterior.scaler.encoding if isinstance(saved.posterior, Fitted) else None
    facts = {
        "target": saved.columns.targets or saved.columns.target,
        "formula": saved.columns.formula,
        "classes": getattr(saved.posterior, "classes", encoding and encoding.classes),
        "not_complete": _shortfalls(saved),
    }
    return {name: json.dumps(value) for name, value in (facts | more).items() if value}


def _shortfalls(saved: SavedPosterior) -> list[str]:
    lacking = f"the posterior lacks the data of {', '.join(saved.missing)[:1000]}"
    problems = [*saved.problems, *[lacking] * bool(saved.missing)]
    return [f"Not complete: {each.removesuffix('.')}." for each in problems]
