"""Settings of neural models."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from peer.config.section import Section


def _split_widths(value: Any) -> Any:
    if isinstance(value, str):
        return [width.strip() for width in value.split(",") if width.strip()]
    return [value] if isinstance(value, int) else value


Widths = Annotated[
    tuple[Annotated[int, Field(ge=1, le=65_536)], ...], BeforeValidator(_split_widths)
]


class NeuralSettings(Section):
    hidden: Widths = Field((1024,), max_length=64, description="Widths of mlp's hidden layers.")
    learning_rate: float | None = Field(
        None,
        gt=0,
        le=1,
        description="A neural model's first step size. Default: from its layers and algorithm.",
    )
    local_steps: int | None = Field(
        None,
        ge=0,
        description="Gradient steps a round at the largest site; 0 turns training off. "
        "Default: from its rows.",
    )
    round_share: float = Field(
        1.0, gt=0, le=1, description="baygo-paper: the share of a site's rows drawn for a round."
    )
    prior_centre: Literal["start", "zero"] | None = Field(
        None,
        description="Where a neural prior is centred: start (the default for mlp, and right for "
        "pretrained weights) or zero.",
    )
    tempering: float = Field(
        1200.0,
        ge=1,
        le=1e6,
        description="How many times narrower, in variance, a neural posterior is than Laplace's.",
    )
    quantisation: float = Field(
        1.0,
        ge=1e-3,
        le=2,
        description="The step, in posterior sd, to which a neural payload rounds the means.",
    )
    standardise: bool = Field(
        True, description="Scale a neural model's inputs. Turn it off for token numbers."
    )
    device: str = Field(
        "auto",
        pattern=r"^(auto|cpu|cuda(:\d+)?)$",
        description="auto (CUDA if present), cpu, cuda or cuda:N.",
    )
    # Written by `init`, for agents that have no rows to tell from: each array column's shape.
    shapes: dict[str, tuple[Annotated[int, Field(ge=1)], ...]] = Field(default_factory=dict)
    tokens: bool = False
