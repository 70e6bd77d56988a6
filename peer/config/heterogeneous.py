"""Settings of the algorithms for sites that differ.

A side table may be named by its path. It is read once, and from then on held as plain values, so
that a written network file needs no other.
"""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from peer.config.section import Location, Names, Section, lower
from peer.errors import BaygoError

_WeightRule = Annotated[Literal["metropolis", "uniform"], BeforeValidator(lower)]
_Weight = Annotated[float, Field(gt=0, lt=1e50)]
_Span = tuple[Annotated[int, Field(ge=0)], Annotated[int, Field(ge=1)]]


_DESCENDING = ("diffusion", "multitask", "subspace", "dif-maml")
# The algorithms that each setting belongs to.
_OWNERS = {
    **dict.fromkeys(("step", "cooling"), _DESCENDING),
    "intercept": _DESCENDING[:3],
    **dict.fromkeys(("task", "ways", "shots", "queries", "tasks"), ("dif-maml",)),
    **dict.fromkeys(("inner_step", "inner_steps", "first_order"), ("dif-maml",)),
    **dict.fromkeys(("views", "stream", "forgetting", "episode", "training_rounds"), ("social",)),
    **dict.fromkeys(("coordinates", "nearest"), (*_DESCENDING, "social")),
    "eta": ("multitask",),
    "subspace": ("subspace",),
    "weights": ("diffusion", "multitask", "dif-maml", "social"),
}


class View(Section):
    """What one agent of a social network sees, and with what. None means as the network says."""

    features: Names | None = None
    model: str | None = None
    hidden: tuple[Annotated[int, Field(ge=1, le=65_536)], ...] | None = None
    patch: tuple[_Span, _Span] | None = None  # rows, then columns, of an image


class DescentSettings(Section):
    step: float | None = Field(
        None,
        gt=0,
        lt=1e50,
        description="diffusion, multitask, subspace, dif-maml: the step size. "
        "Default: from the data's curvature.",
    )
    cooling: float | None = Field(
        None,
        gt=0,
        le=1,
        description="The share of the step that is left by the last round. "
        "Default: 0.01, or 1 if --step is given.",
    )
    intercept: bool = Field(
        True, description="diffusion, multitask, subspace: whether a regression has one."
    )
    # By agent: the weight that it gives to each neighbour.
    weights: _WeightRule | Location | dict[str, dict[str, _Weight]] | None = Field(
        None, description="metropolis (default), uniform, or a table of weighted edges."
    )
    coordinates: Location | None = Field(
        None, description="A table of each site's lat and lon, or x and y, to make the graph from."
    )
    nearest: int = Field(4, ge=1, description="How many nearest sites --coordinates joins each to.")
    eta: float | None = Field(
        None,
        ge=0,
        lt=1e50,
        description="multitask: how strongly neighbours' models attract. Default: by validation.",
    )
    # By site: the basis vectors' values, for all coefficients alike or by coefficient.
    subspace: (
        Location | dict[str, tuple[float, ...]] | dict[str, dict[str, tuple[float, ...]]] | None
    ) = Field(None, description="A table of the basis that the sites' coefficients must lie in.")


class MetaSettings(Section):
    task: str | None = Field(
        None, description="dif-maml: the column that says which task a row belongs to."
    )
    ways: int | None = Field(
        None, ge=2, le=1000, description="dif-maml: make each task from this many random classes."
    )
    shots: int = Field(
        5, ge=1, description="dif-maml: examples to adapt to, of a task or of each of its classes."
    )
    queries: int | None = Field(
        None, ge=1, description="dif-maml: examples that judge an adaptation. Default: --shots."
    )
    tasks: int = Field(4, ge=1, le=10_000, description="dif-maml: tasks an agent draws a round.")
    inner_step: float | None = Field(
        None,
        gt=0,
        lt=1e50,
        description="dif-maml: the step of an adaptation. "
        "Default: from the module, or 0.4 with --ways.",
    )
    inner_steps: int = Field(1, ge=1, le=100, description="dif-maml: steps in an adaptation.")
    first_order: bool = Field(False, description="dif-maml: leave out second derivatives.")


class SocialSettings(Section):
    views: Location | dict[str, View] | None = Field(
        None, description="social: a table of each agent's features, model and image patch."
    )
    stream: Location | None = Field(
        None, description="social: a table of observations to decide on, in order of time."
    )
    forgetting: float = Field(
        0,
        ge=0,
        lt=1,
        description="social: the share of its belief that an agent drops at each observation, "
        "for a state that changes.",
    )
    episode: int | None = Field(
        None, ge=1, description="social: start with no belief again after this many observations."
    )
    training_rounds: int = Field(
        20, ge=1, le=100_000, description="social: rounds in which an agent trains alone, first."
    )


class HeterogeneousSettings(SocialSettings, MetaSettings, DescentSettings):
    def check_belonging(self, algorithm: str) -> None:
        """Refuses a setting that `algorithm` would ignore."""
        for key, owners in _OWNERS.items():
            given = getattr(self, key) != HeterogeneousSettings.model_fields[key].default
            if given and algorithm not in owners:
                option = "--" + key.replace("_", "-")
                raise BaygoError(f"{option} is for {' or '.join(owners)}, not {algorithm}")
