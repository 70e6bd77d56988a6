"""A study: one analysis, frozen before its first round, and named by a hash."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import blake2b
from typing import Any

from peer.algorithms.algorithm import Algorithm
from peer.data.schema import Schema
from peer.models.model import Model
from peer.models.own import OWN
from peer.totals.guard import Guard

# The name of the study that a network file describes.
FOUNDING = "default"


@dataclass(frozen=True)
class Study:
    """`schema` is settled, and the model and the algorithm hold their tables' values."""

    schema: Schema
    model: Model
    algorithm: Algorithm
    seed: int = 0
    rounds: int | None = None
    min_rows: int = 1  # at an agent, no lower than its site's floor
    lockstep: bool = False
    name: str = FOUNDING
    masked: bool = False  # all that a site adds
    masks_last_layer: bool = False  # of a network, whose weights are shared all the same
    is_stream: bool = False
    submission: str = ""  # a hash of the signed study and of what its sites agreed, if it has one

    @cached_property
    def guard(self) -> Guard:
        model = self.model
        return Guard(
            # Under a vertical partition no sum leaves a site, only its beliefs.
            1 if self.algorithm.vertical else self.min_rows,
            self.schema.target or "the target",
            getattr(model, "half_life", None),
            model.cross_products,
            self.is_stream,
        )

    @property
    def privacy(self) -> str:
        return "masked" if self.masked or self.masks_last_layer else "open"

    @property
    def is_exact(self) -> bool:
        """Whether the posterior is a function of the sites' records, so rows can come and go."""
        return self.algorithm.is_exact(self.model)

    @property
    def takes_rows(self) -> bool:
        """Whether its agents take more rows, and withdrawals."""
        return self.algorithm.ends_in_totals(self.model)

    def under_masks(self, asked: bool) -> Study:
        is_exact = self.is_exact
        return replace(self, masked=asked and is_exact, masks_last_layer=asked and not is_exact)

    @cached_property
    def specification(self) -> dict[str, Any]:
        """All that must be equal for two agents to be learning the same thing, as JSON values."""
        schema = self.schema

        def kind(name: str | None) -> str:
            return "categorical" if schema.is_categorical(name) else "numeric"

        whole: dict[str, Any] = {
            "algorithm": self.algorithm.name,
            "lockstep": self.lockstep,
            "target": f"{schema.target} ({kind(schema.target)})".casefold(),
        }
        if not self.algorithm.vertical:
            whole["model"] = self.model.name
            whole |= {f"column {name.casefold()}": kind(name) for name in schema.features or ()}
        if self.submission:
            whole["submission"] = self.submission
        if self.privacy == "masked":
            whole["privacy"] = "masked"
        whole |= schema.derivation.specification
        if not self.is_exact:
            whole |= {"levels": schema.levels, "classes": schema.classes}
        return dict(json.loads(json.dumps(whole | self.algorithm.specification(self))))

    @cached_property
    def digest(self) -> str:
        """Equal at all the agents that take part."""
        content = json.dumps([self.name, self.specification], sort_keys=True)
        return blake2b(content.encode(), digest_size=8).hexdigest()

    @property
    def keys(self) -> dict[str, Any]:
        """The keys of a network file from which an agent makes this study again, with no data."""
        options = self.schema.as_keys() | self.model.as_keys() | self.algorithm.as_keys()
        named = {} if self.model.name == OWN else {"model": self.model.name}
        privacy = "masked" if self.privacy == "masked" else None
        return options | named | {"rounds": self.rounds, "privacy": privacy}
