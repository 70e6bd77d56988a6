"""Checkpoints of earlier formats, rewritten as this release would have saved them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from peer.beliefs.parcel import Parcel
from peer.catalogue import algorithm_class
from peer.models.format_1 import upgraded_record, with_root
from peer.models.own import OWN
from peer.totals.format_1 import flooded_records


def _summable_records(checkpoint: Parcel) -> Parcel:
    """Every site's record keeps its origin, header and counter, and its values become addends."""
    if "rule.covariance" in checkpoint.arrays:
        return checkpoint | with_root(checkpoint.part("rule")).under("rule")
    if "rule.headers" not in checkpoint.facts:
        return checkpoint
    model, headers = checkpoint.fact("owner", dict)["model"], checkpoint.names("rule.headers")
    table = checkpoint.array("rule.table", (None, 3), np.int64).copy()
    bodies = np.split(checkpoint.array("rule.values", (None,)), table[:, 2].cumsum() // 8)
    records = [upgraded_record(model, headers[k], bodies[at]) for at, k in enumerate(table[:, 1])]
    table[:, 2] = [record.nbytes for record in records]
    values = np.concatenate([np.zeros(0), *records])
    return checkpoint | Parcel(arrays={"rule.table": table, "rule.values": values})


def _own_options(checkpoint: Parcel) -> Parcel:
    """The owner listed other algorithms' defaults too, and called a user's own model linear."""
    owner = dict(checkpoint.fact("owner", dict))
    algorithm = algorithm_class(owner["algorithm"])
    for key in {"intercept", "inner_steps", "forgetting"} - algorithm.model_fields.keys():
        owner.pop(key, None)
    headers = [header for header in checkpoint.facts.get("rule.headers", ()) if header]
    is_regression = owner.get("model") in ("linear", "logistic") and algorithm.asynchronous
    if is_regression and not all(header.startswith("[") for header in headers):
        owner["model"] = OWN
    return checkpoint | Parcel({"owner": owner})


# Each takes a whole checkpoint of format 1: "owner", "rounds", and the rule's state under "rule.".
_FROM_FORMAT_1: tuple[Callable[[Parcel], Parcel], ...] = (
    _summable_records,
    flooded_records,
    _own_options,
)


def upgraded(version: int, checkpoint: Parcel) -> Parcel:
    """Raises InvalidParcel."""
    for step in _FROM_FORMAT_1 if version == 1 else ():
        checkpoint = step(checkpoint)
    return checkpoint
