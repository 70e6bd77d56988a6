"""The options of a regression whose sites may differ."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from peer.models.site_effects.estimation import Criteria
from peer.options import Options, lower

# Of the test of equal intercepts. A stream is tested again and again.
_LEVEL, _STREAM_LEVEL = 0.01, 1e-6


class SiteOptions(Options):
    title, harmless = "An intercept for each site", True

    site_effects: Annotated[Literal["auto", "none", "random", "fixed"], BeforeValidator(lower)] = (
        Field("auto", description="An intercept for each site. auto: if a test finds them unequal.")
    )
    cluster_errors: bool = Field(
        False, description="Standard errors that are clustered by site. They need many sites."
    )
    # Whether the sites are only shares of one table, made by a split.
    dealt: bool = Field(False, exclude=True)

    @property
    def effects_asked(self) -> str:
        return "none" if self.dealt and self.site_effects == "auto" else self.site_effects

    def rules(self, is_stream: bool) -> Criteria:
        level = _STREAM_LEVEL if is_stream else _LEVEL
        return Criteria(self.effects_asked, level, self.cluster_errors)

    def as_keys(self) -> dict[str, Any]:
        """An agent that is handed its share cannot tell that it came from a split."""
        return super().as_keys() | {"site_effects": self.effects_asked}

    def given(self) -> dict[str, Any]:
        return Options.given(self.model_copy(update={"dealt": False}))
