"""What a study asks of an algorithm before it starts. Its `Rule` then does the learning."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field

from peer.algorithms.rule import Rule
from peer.data.columns import Columns
from peer.data.rows import Rows, Site
from peer.data.schema import Schema
from peer.errors import BaygoError
from peer.membership.members import Roster
from peer.membership.network import Network
from peer.models.model import Model
from peer.models.validation.options import asks_validation
from peer.options import Options, lower

if TYPE_CHECKING:
    from peer.study.study import Study


class Algorithm(Options):
    """A subclass's fields are the algorithm's options. `peer.catalogue` names it.

    A study is planned by calling these methods in the order in which they stand.
    """

    name: str = Field("", exclude=True)

    # The models that it takes, in words.
    models: ClassVar[str]
    # Agents do not wait for each other, and all end with one model before any limit on rounds.
    asynchronous: ClassVar[bool] = False
    # A round cannot do without a neighbour that is down.
    needs_all: ClassVar[bool] = False
    # A vertical partition: each site has columns and a model of its own.
    vertical: ClassVar[bool] = False
    # Keys that name tables of one site's own, which no other site may be handed.
    private: ClassVar[tuple[str, ...]] = ()
    # Why members' data may never arrive.
    why_missing: ClassVar[str] = ""

    def columns(self, asked: Columns) -> Columns:
        """What to read of the sites' tables."""
        return asked

    def model_for(self, model: Model, keys: Mapping[str, Any]) -> Model:
        """What it trains when it is asked for `model` with these options."""
        return model

    def takes(self, model: Model) -> bool:
        return True

    def is_exact(self, model: Model) -> bool:
        """Whether the posterior is a function of the sites' records, so rows can come and go."""
        return False

    def ends_in_totals(self, model: Model) -> bool:
        """Whether all or part of the fit is a total, which masks can hide and new rows renew."""
        return self.is_exact(model)

    def modules(self, model: Model) -> set[str]:
        """The names of the neural models that agents will train."""
        return {model.name} if model.needs_torch else set()

    def holders(self, sites: Mapping[str, Site]) -> Mapping[str, Site]:
        """The agents that there will be, with their rows."""
        return sites

    def on(
        self, network: Network, ids: Sequence[str], seed: int, site_column: str | None
    ) -> tuple[Self, Network]:
        """With the values of the tables that its options name, and the network with its links."""
        return self, network.linked(seed, ids)

    def schema_for(self, model: Model, schema: Schema, batches: Sequence[Rows]) -> Schema:
        return model.schema_for(schema, batches)

    def test_rows(self, rows: Rows | None, asked: bool) -> Rows | None:
        """What to score on. Without `asked`, the rows only came with the data."""
        return rows

    def prepared(self, study: Study, site: Site) -> Site:
        """A site with all that its agent will need. Refuses rows that it could not take."""
        study.model.check(study.schema, site.rows)
        return site

    def with_inputs(self, study: Study, sites: Mapping[str, Site]) -> Mapping[str, Site]:
        """The sites with their parts of a further table, which is read once for all of them."""
        return sites

    def default_rounds(self, study: Study, sites: Mapping[str, Site]) -> int | None:
        """Also refuses what cannot work. A lone agent has only its own site."""
        return None

    def specification(self, study: Study) -> dict[str, Any]:
        """What must be equal between neighbours, beside what `Study` lists."""
        return study.model.specification(study.schema, study.seed)

    def rule(self, study: Study, site: Site, roster: Roster) -> Rule:
        raise NotImplementedError

    def require(self, model: Model) -> None:
        if not self.takes(model):
            raise BaygoError(f"{self.name} takes {self.models}")
        if asks_validation(model):
            raise BaygoError(f"--validation is for baygo, not {self.name}")


class Following(Options):
    title, harmless = "Following a neighbour (baygo, baygo-paper)", True

    selection: Annotated[Literal["kl", "random"], BeforeValidator(lower)] = Field(
        "kl", description="How the neighbour to follow is chosen."
    )
