"""Everything that can be said about a network, in its file or on the command line."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from peer.config.heterogeneous import HeterogeneousSettings
from peer.config.members import AgentId, Edge, Member
from peer.config.neural import NeuralSettings
from peer.config.section import Location, Names, Section, Source, Sources, locate, lower
from peer.graph.topologies import NAMES, is_named

SMALL_MODELS = ("linear", "logistic", "poisson", "discrete")
PaperAlgorithm = Literal["baygo-paper", "uniform", "alone", "centralised"]
HeterogeneousAlgorithm = Literal["diffusion", "multitask", "subspace", "dif-maml", "social"]
Algorithm = Annotated[
    Literal["baygo", PaperAlgorithm, HeterogeneousAlgorithm], BeforeValidator(lower)
]


def _graph(graph: str, info: ValidationInfo) -> str:
    return graph.lower() if is_named(graph) else str(locate(graph, info))


def _model(model: str) -> str:
    if ":" not in model and lower(model) not in (*SMALL_MODELS, "mlp"):
        raise ValueError(f"use {', '.join(SMALL_MODELS)}, mlp or module:factory, not {model!r}")
    return model if ":" in model else model.strip().lower()


def _count_or_names(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    text = str(value).strip()
    if text.lstrip("-").isdecimal():
        return int(text)
    if not isinstance(value, str) or text.replace(".", "", 1).isdecimal():
        raise ValueError(f"give a whole number or a list of ids, not {value!r}")
    return [name.strip() for name in text.split(",")]


def _numbers_as_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [str(each) for each in value]
    return str(value) if isinstance(value, int | float) else value


class DataSettings(Section):
    data: Sources = ()
    target: str | None = Field(None, description="The column to predict.")
    features: Names | None = Field(
        None, description="The columns to predict from, as A,B. Default: the others."
    )
    categorical: Names | None = Field(
        None, description="Columns whose numbers are names of categories."
    )
    decimal: Literal[".", ","] | None = Field(
        None, description="The decimal mark. Default: the one that the columns in use show."
    )
    missing: Annotated[Names, BeforeValidator(_numbers_as_text)] | None = Field(
        None,
        description="What stands for a missing value, as A,B or COLUMN=A, in place of the usual "
        "marks.",
    )
    encoding: str | None = Field(
        None, description="The encoding of a text table, such as windows-1252. Default: UTF-8."
    )
    names: Names | None = Field(None, description="Column names for a table without a header.")
    site: str | None = Field(None, description="The column that says which site holds a row.")
    agents: Annotated[int | tuple[AgentId, ...], BeforeValidator(_count_or_names)] | None = Field(
        None, description="How many agents share the rows, or their ids as A,B."
    )
    split: str = Field("iid", description="iid, paper, dirichlet:A or threshold:COL:V.")
    test: Source | None = Field(None, description="Rows to score the result on.")
    min_rows: int = Field(
        3, ge=1, description="The fewest rows of a site, an update or a level that are used."
    )
    follow: bool = Field(
        False, description="Lasting agents go on reading their files as they grow."
    )
    feed: float = Field(
        0, ge=0, le=1e5, description="Rows a second for lasting agents on demo data."
    )
    half_life: float | None = Field(
        None, ge=1, description="Forget: a row counts half after this many more at its site."
    )
    # Written by `init`, so that sites read their columns alike.
    settled: bool = False
    yes_no: Names = ()
    classes: Names | None = None
    levels: dict[str, Names] = Field(default_factory=dict)


class LearningSettings(Section):
    model: Annotated[str, AfterValidator(_model)] | None = Field(
        None,
        description="linear, logistic, poisson, discrete, mlp or module:factory. "
        "Default: chosen from the target.",
    )
    algorithm: Algorithm = Field("baygo", description="How agents learn from each other.")
    noise: float | None = Field(
        None, gt=1e-50, lt=1e50, description="The sd of a numeric target's noise, if it is known."
    )
    prior_variance: float | None = Field(
        None, gt=1e-50, lt=1e50, description="Use the paper's prior, N(0, this), on each weight."
    )
    hypotheses: Location | dict[str, dict[str, float]] | None = Field(
        None, description="A table of the discrete model's hypotheses, one a row."
    )
    delta: float = Field(0.5, gt=0, lt=1, description="baygo-paper: an agent's weight on itself.")
    batch: int | None = Field(None, ge=1, description="Rows in one local update.")
    selection: Annotated[Literal["kl", "random"], BeforeValidator(lower)] = Field(
        "kl", description="How the neighbour to follow is chosen."
    )
    lockstep: bool | None = Field(
        None, description="Wait for neighbours each round. Default: for all algorithms but baygo."
    )
    seed: int = Field(0, description="Decides the split, the graph and every other draw.")


class RunSettings(Section):
    graph: Annotated[str, AfterValidator(_graph)] | None = Field(
        None, description=f"{NAMES} or a table of edges. Default: degree 4."
    )
    rounds: int | None = Field(None, ge=1, description="Stop each agent after this many rounds.")
    until_accuracy: float | None = Field(
        None, gt=0, le=1, description="Stop when every agent has had this test accuracy."
    )
    timeout: float = Field(600, gt=0, description="Give up after this many seconds.")
    out: Location | None = Field(None, description="A folder for results and checkpoints.")
    history: Location | None = Field(
        None, description="A folder in which each agent keeps its posterior of every round."
    )
    history_every: int = Field(1, ge=1, description="Keep only one in this many rounds there.")
    history_of: Names | None = Field(None, description="Keep only these agents' there, as A,B.")
    threads: int | None = Field(None, ge=1, description="Compute threads of a neural agent.")
    insecure: bool = Field(False, description="Plaintext: anyone who reaches an agent can join.")
    max_message_mb: int | None = Field(
        None, ge=1, le=2000, description="Default: 64, or 1024 for neural models."
    )


# Later bases come first in the help and in a written file.
class Network(HeterogeneousSettings, NeuralSettings, RunSettings, LearningSettings, DataSettings):
    format: Literal[1] = 1
    name: str = "baygo"
    credentials: Location | None = None
    removed: tuple[AgentId, ...] = ()
    members: dict[AgentId, Member] = Field(default_factory=dict)
    edges: tuple[Edge, ...] = ()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if both := sorted(self.members.keys() & set(self.removed)):
            raise ValueError(f"{both[0]} was removed for good, and can only return under a new id")
        for edge in self.edges:
            if strangers := sorted(set(edge.between) - self.members.keys()):
                raise ValueError(f"an entry of edges names {strangers[0]}, which is not a member")
        return self

    @property
    def is_neural(self) -> bool:
        return self.model is not None and self.model not in SMALL_MODELS

    @property
    def keeps_evidence(self) -> bool:
        return self.algorithm == "baygo" and not self.is_neural

    @property
    def max_message_bytes(self) -> int:
        return (self.max_message_mb or (1024 if self.is_neural else 64)) << 20

    def changed(self, **changes: Any) -> Self:
        """With values that are known to be valid."""
        return self.model_copy(update=changes)
