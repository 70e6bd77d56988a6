"""The rule of social learning: each agent's view, its own classifier, and the stream."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from peer.algorithms.heterogeneous.pretraining import Pretraining
from peer.algorithms.heterogeneous.social import Social, SocialOptions
from peer.algorithms.rule import Roster, Rule
from peer.assembly.catalogue import family_of
from peer.assembly.heterogeneous.links import weighting_of
from peer.assembly.heterogeneous.streams import encode_stream, stream_of
from peer.assembly.heterogeneous.tables import row_by_site
from peer.config.heterogeneous import View
from peer.config.members import Member
from peer.config.network import Network
from peer.data.rows import Site
from peer.errors import BaygoError
from peer.models.point.decisions import Decisions, FeatureView

_PATCH = re.compile(r"\[?(\d+):(\d+)[\s,;]+(\d+):(\d+)\]?")


def prepare(network: Network, sites: Mapping[str, Site]) -> Network:
    if network.stream is None and not all(site.stream for site in sites.values()):
        raise BaygoError("social needs --stream, a table of the observations to decide on")
    if len(network.classes or ()) < 2:
        raise BaygoError(
            f"social decides between classes: name {network.target} in --categorical. A lone "
            "agent takes them from `classes` in its network file"
        )
    if isinstance(network.views, Path):
        network = network.changed(views=_read_views(network, network.views))
    lengths = []
    for site in sites.values():
        try:
            _local_training(network, site)
            lengths.append(len(stream_of(network, site, _feature_view(network, site)).seen))
        except BaygoError as error:
            raise BaygoError(f"the view of {site.id}: {error}") from None
    if not max(lengths):
        raise BaygoError(f"{network.stream} has no observations")
    return network.changed(rounds=network.rounds or max(lengths))


def specification(network: Network, site: Site, factory: Any = None) -> dict[str, Any]:
    return {}


def build_rule(network: Network, site: Site, roster: Roster, factory: Any = None) -> Rule:
    (alone, seen), feature_view = _local_training(network, site), _feature_view(network, site)

    def rule() -> Rule:
        return family_of(alone).build_rule(alone, seen, Roster(site.id, (), (site.id,)), factory)

    def with_code(saved: Decisions) -> Decisions:
        return saved.with_factory(factory or alone.model) if saved.needs_factory else saved

    assert network.classes
    pretraining = Pretraining(rule, network.training_rounds, seen.rows, feature_view, with_code)
    options = SocialOptions(
        weighting_of(network, site.id), network.forgetting, network.episode, network.rounds
    )
    return Social(
        pretraining, stream_of(network, site, feature_view), network.classes, roster, options
    )


def with_own_stream(network: Network, site: Site) -> Site:
    """For a deployment: the stream's table also holds what the other agents observe."""
    return replace(
        site, stream=encode_stream(stream_of(network, site, _feature_view(network, site)))
    )


def _view(network: Network, site: Site) -> View:
    return network.views.get(site.id, View()) if isinstance(network.views, dict) else View()


def _feature_view(network: Network, site: Site) -> FeatureView:
    view, spellings = _view(network, site), {name.casefold(): name for name in site.rows.features}
    wanted = view.features or site.rows.features
    return FeatureView(tuple(spellings.get(name.casefold(), name) for name in wanted), view.patch)


def _local_training(network: Network, site: Site) -> tuple[Network, Site]:
    """The settings and rows with which the agent trains, as the only member of a network."""
    view = _view(network, site)
    model = view.model or network.model or ""
    model = model if ":" in model else model.lower()
    if model not in ("logistic", "mlp") and ":" not in model:
        raise BaygoError(f"a classifier is logistic, mlp or module:factory, not {model!r}")
    seen = replace(site, rows=_feature_view(network, site).of(site.rows))
    alone = network.changed(
        algorithm="baygo",
        model=model,
        hidden=view.hidden or network.hidden,
        members={site.id: Member()},
        rounds=network.training_rounds,
        # Only beliefs leave the site, so no row need be held back.
        min_rows=1,
    )
    return family_of(alone).prepare(alone, {site.id: seen}), seen


def _read_views(network: Network, path: Path) -> dict[str, View]:
    views = {}
    for name, row in row_by_site(network, path).items():
        keys: dict[str, Any] = {column: text for column, text in row.items() if text}
        for listed in keys.keys() & {"features", "hidden"}:
            keys[listed] = [part.strip() for part in re.split("[,;]", keys[listed]) if part.strip()]
        if "patch" in keys:
            if not (ends := _PATCH.fullmatch(keys["patch"])):
                raise BaygoError(f"{path}, {name}: a patch is rows and columns, such as 0:9 9:19")
            keys["patch"] = ends.groups()[:2], ends.groups()[2:]
        try:
            views[name] = View.model_validate(keys)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            raise BaygoError(
                f"{path}, {name}, {error['loc'][0]}: {error['msg']}. The columns are site, "
                f"{', '.join(View.model_fields)}"
            ) from None
    return views
