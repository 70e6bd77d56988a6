"""The options of social learning: each agent's view, its own classifier, and the stream."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field, ValidationError

from peer.algorithms.baygo import Baygo
from peer.algorithms.heterogeneous.combination import Weighted
from peer.algorithms.heterogeneous.pretraining import Observations, Pretraining
from peer.algorithms.heterogeneous.social import SocialOptions, SocialRule
from peer.algorithms.rule import Rule
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.catalogue import MODELS, model_class, names_code
from peer.data.rows import Labels, Rows, Site
from peer.data.schema import Schema
from peer.data.side_tables import SiteTables
from peer.data.sources import read_views
from peer.errors import BaygoError
from peer.membership.members import Roster
from peer.models.model import Model, NormalPrior
from peer.models.neural.model import NeuralOptions, Widths
from peer.models.point.decisions import Decisions, FeatureView
from peer.options import Location, Names, Options
from peer.wire.parcels import decode_parcel, encode_parcel
from peer.wire.rows import pack_rows, unpack_rows

if TYPE_CHECKING:
    from peer.study.study import Study

_PATCH = re.compile(r"\[?(\d+):(\d+)[\s,;]+(\d+):(\d+)\]?")
_Span = tuple[Annotated[int, Field(ge=0)], Annotated[int, Field(ge=1)]]


class LocalModel(Options):
    """What one agent sees, and with what model. None means as the study says."""

    features: Names | None = None
    model: str | None = None
    hidden: Widths | None = None
    patch: tuple[_Span, _Span] | None = None  # rows, then columns, of an image


class Social(Weighted, NeuralOptions, NormalPrior):
    title = "Social learning"
    vertical, private, common = True, ("stream",), ("forgetting", "episode")

    views: Location | dict[str, LocalModel] | None = Field(
        None, description="A table of each agent's features, model and image patch."
    )
    stream: Location | None = Field(
        None, description="A table of observations to decide on, in order of time."
    )
    forgetting: float = Field(
        0,
        ge=0,
        lt=1,
        description="The share of its belief that an agent drops at each observation, for a "
        "state that changes.",
    )
    episode: int | None = Field(
        None, ge=1, description="Start with no belief again after this many observations."
    )
    training_rounds: int = Field(
        20, ge=1, le=100_000, description="Rounds in which an agent trains alone, first."
    )

    def modules(self, model: Model) -> set[str]:
        views = self.views.values() if isinstance(self.views, dict) else ()
        names = {_spelt(view.model) for view in views if view.model}
        neural = {name for name in names if _is_known(name) and model_class(name).needs_torch}
        return super().modules(model) | neural

    def read_tables(self, tables: SiteTables) -> dict[str, Any]:
        values = super().read_tables(tables)
        if isinstance(self.views, Path):
            values["views"] = _read_views(tables, self.views)
        return values

    def schema_for(self, model: Model, schema: Schema, batches: Sequence[Rows]) -> Schema:
        if len(schema.classes or ()) < 2:
            raise BaygoError(
                f"social decides between classes: name {schema.target} in --categorical. A lone "
                "agent takes them from `classes` in its network file"
            )
        return schema

    def prepared(self, study: Study, site: Site) -> Site:
        local, seen = self._local(study, site)
        local.model.check(local.schema, seen.rows)
        return site

    def with_inputs(self, study: Study, sites: Mapping[str, Site]) -> Mapping[str, Site]:
        """Each with its own observations: the stream's table also holds what the others observe."""
        if not (views := {name: self._seen(s) for name, s in sites.items() if not s.stream}):
            return sites
        if self.stream is None:
            raise BaygoError("social needs --stream, a table of the observations to decide on")
        streams = _read_stream(study.schema, self.stream, views)
        return {name: replace(s, stream=streams.get(name, s.stream)) for name, s in sites.items()}

    def default_rounds(self, study: Study, sites: Mapping[str, Site]) -> int:
        if not (length := max(len(self._observations(site).seen) for site in sites.values())):
            raise BaygoError(f"{self.stream} has no observations")
        return length

    def rule(self, study: Study, site: Site, roster: Roster) -> Rule:
        local, seen = self._local(study, site)

        def local_rule() -> Rule:
            return local.algorithm.rule(local, seen, Roster(site.id, (), (site.id,)))

        def with_code(saved: Decisions) -> Decisions:
            code = local.model.factory or local.model.name
            return saved.with_factory(code) if saved.needs_factory else saved

        classes, view = study.schema.classes or (), self._seen(site)
        pretraining = Pretraining(local_rule, self.training_rounds, seen.rows, view, with_code)
        options = SocialOptions(
            self.weighting(site.id), self.forgetting, self.episode, study.rounds
        )
        return SocialRule(pretraining, self._observations(site), classes, roster, options)

    def _view(self, site: Site) -> LocalModel:
        return (
            self.views.get(site.id, LocalModel()) if isinstance(self.views, dict) else LocalModel()
        )

    def _seen(self, site: Site) -> FeatureView:
        view, spellings = self._view(site), {name.casefold(): name for name in site.rows.features}
        wanted = view.features or site.rows.features
        return FeatureView(tuple(spellings.get(n.casefold(), n) for n in wanted), view.patch)

    def _local(self, study: Study, site: Site) -> tuple[Study, Site]:
        """The study and the rows with which the agent trains, as the only member of a network."""
        view, name = self._view(site), _spelt(self._view(site).model or study.model.name)
        keys = self.given() | ({"hidden": view.hidden} if view.hidden else {})
        model = _is_known(name) and model_class(name).of(
            keys, name=name, factory=study.model.factory
        )
        if not model or not (model.needs_classes or model.needs_torch):
            raise BaygoError(f"a classifier is logistic, mlp or module:factory, not {name!r}")
        rows = self._seen(site).of(site.rows)
        local = replace(
            study,
            schema=model.schema_for(study.schema.of_features(list(rows.features)), [rows]),
            model=model.loaded(),
            algorithm=Baygo.of({}),
            rounds=self.training_rounds,
            min_rows=1,  # only beliefs leave the site, so no row need be held back
        )
        return local, replace(site, rows=rows)

    def _observations(self, site: Site) -> Observations:
        try:
            parcel = decode_parcel(site.stream, 1 << 31)
            rows = unpack_rows(parcel.part("rows"), Rows(self._seen(site).of(site.rows).features))
            seen = parcel.array("seen", (None,), np.int32) > 0
            return Observations(rows, seen, parcel.array("truth", seen.shape, np.int32))
        except InvalidParcel as error:
            raise BaygoError(f"its observations do not fit ({error}): deploy it again") from None


def _spelt(model: str) -> str:
    return model if names_code(model) else model.lower()


def _is_known(model: str) -> bool:
    return names_code(model) or model in MODELS


def _read_stream(schema: Schema, path: Path, views: Mapping[str, FeatureView]) -> dict[str, bytes]:
    """The true classes, where the table has them, are only for scoring."""
    assert schema.classes
    parts, target = read_views(path, schema.columns, [view.features for view in views.values()])
    truth = np.full(len(parts[0][1] if target is None else target), -1, np.int32)
    if isinstance(target, Labels):
        known = target.codes >= 0
        truth[known] = target[known].positions(schema.classes)
    streams = {}
    for (name, view), (rows, seen) in zip(views.items(), parts, strict=True):
        arrays = {"seen": seen.astype(np.int32), "truth": truth[: len(seen)]}
        parcel = pack_rows(view.of(rows)).under("rows") | Parcel(arrays=arrays)
        streams[name] = encode_parcel(parcel)
    return streams


def _read_views(tables: SiteTables, path: Path) -> dict[str, LocalModel]:
    views = {}
    for name, row in tables.row_by_site(path).items():
        keys: dict[str, Any] = {column: text for column, text in row.items() if text}
        for listed in keys.keys() & {"features", "hidden"}:
            keys[listed] = keys[listed].replace(";", ",")
        if "patch" in keys:
            if not (ends := _PATCH.fullmatch(keys["patch"])):
                raise BaygoError(f"{path}, {name}: a patch is rows and columns, such as 0:9 9:19")
            keys["patch"] = ends.groups()[:2], ends.groups()[2:]
        try:
            views[name] = LocalModel.model_validate(keys)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            raise BaygoError(
                f"{path}, {name}, {error['loc'][0]}: {error['msg']}. The columns are site, "
                f"{', '.join(LocalModel.model_fields)}"
            ) from None
    return views
