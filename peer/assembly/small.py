"""Rules for the small models: linear, logistic, Poisson and discrete."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from peer.algorithms.evidence import EvidenceRule
from peer.algorithms.pooling import Batched, ConjugateModel, pooling_rule
from peer.algorithms.rule import Roster, Rule
from peer.assembly.checks import check_sites
from peer.config.network import Network
from peer.data.rows import Labels, Rows, Site
from peer.errors import BaygoError
from peer.models.design import Feature, Layout
from peer.models.discrete import Discrete, Hypotheses
from peer.models.evidence import EvidenceModel, OpenTotals
from peer.models.generalised.model import Generalised
from peer.models.likelihoods.lookup import likelihood_named
from peer.models.linear import Linear, LinearUpdates
from peer.models.size import Shape, too_large

_LARGEST_VALUE = 1e40
# The paper's settings for body fat. It states no noise.
_PAPER_NOISE, _PAPER_PRIOR_VARIANCE, _PAPER_ROUNDS = 1.0, 0.5, 100


def prepare(network: Network, sites: Mapping[str, Site]) -> Network:
    if (network.model == "discrete") != bool(network.hypotheses):
        raise BaygoError("--model discrete and --hypotheses, a table with one a row, go together")
    if network.algorithm != "baygo":
        if network.model not in ("linear", "discrete"):
            raise BaygoError(f"{network.algorithm} takes a linear, discrete or neural model")
        network = network.changed(rounds=network.rounds or _PAPER_ROUNDS)
    elif network.prior_variance is not None and (
        network.noise is None or network.model != "linear"
    ):
        raise BaygoError("--prior-variance needs --model linear with its --noise")
    if network.noise is not None and network.model not in ("linear", "discrete"):
        raise BaygoError(f"a {network.model} model has no --noise")
    check_sites(network, sites, check_rows)
    shapes = [Shape.of(site.rows) for site in sites.values()]
    if network.model != "discrete" and shapes and (reason := too_large(shapes)):
        raise BaygoError(f"over all sites {reason}. Merge levels, or choose --features")
    return network


def check_rows(network: Network, rows: Rows) -> None:
    """Refuses rows that the model could not take, before they are stored."""
    target = network.target
    for name, column in (*rows.features.items(), (target, rows.target)):
        if isinstance(column, np.ndarray) and column.ndim > 1:
            raise BaygoError(f"{name} holds arrays, which need --model mlp or a module of your own")
        if (
            isinstance(column, np.ndarray)
            and max(column.max(initial=0), -column.min(initial=0.0)) > _LARGEST_VALUE
        ):
            raise BaygoError(f"{name} holds a number beyond {_LARGEST_VALUE:g}")
    if network.model == "discrete":
        _hypotheses(network, rows).log_likelihood(rows)
        return
    assert network.model and target and rows.target is not None
    likelihood_named(network.model).check_target(rows.target, target)
    if reason := too_large([Shape.of(rows)]):
        raise BaygoError(reason)


def specification(network: Network, site: Site, factory: object = None) -> dict[str, Any]:
    keys = {"noise", "prior_variance", "hypotheses", "half_life"}
    return network.model_dump(mode="json", include=keys)


def build_rule(
    network: Network, site: Site, roster: Roster, factory: Callable[[], EvidenceModel] | None = None
) -> Rule:
    if network.algorithm == "baygo":
        make_model = factory or partial(_evidence_model, network, site.rows[:0])
        return EvidenceRule(make_model, site.rows, roster, network.min_rows)
    updates = _conjugate_model(network, site.rows)
    batched = Batched(updates, site.rows, network.batch, network.seed, site.id)
    return pooling_rule(batched, network, roster)


def fixed_layout(network: Network, rows: Rows) -> Layout:
    """With the levels in the network's settings, and features in an order that all sites share."""
    features = []
    for name in sorted(rows.features, key=str.casefold):
        if isinstance(rows.features[name], Labels) and name not in network.levels:
            raise BaygoError(f"{network.algorithm} needs the levels of {name} in the network file")
        features.append(Feature(name, network.levels.get(name)))
    return Layout(tuple(features))


def _evidence_model(network: Network, rows: Rows) -> EvidenceModel:
    if network.model == "discrete":
        return OpenTotals(Discrete(_hypotheses(network, rows), network.half_life))
    # Levels come from the records alone, so that all agents have the same.
    layout = Layout.of(rows[:0])
    if network.model == "linear":
        return OpenTotals(Linear(layout, network.noise, network.prior_variance, network.half_life))
    return OpenTotals(Generalised(layout, likelihood_named(str(network.model)), network.half_life))


def _conjugate_model(network: Network, rows: Rows) -> ConjugateModel[Any]:
    if network.model == "discrete":
        return Discrete(_hypotheses(network, rows))
    prior_variance = network.prior_variance or _PAPER_PRIOR_VARIANCE
    return LinearUpdates(fixed_layout(network, rows), network.noise or _PAPER_NOISE, prior_variance)


def _hypotheses(network: Network, rows: Rows) -> Hypotheses:
    assert isinstance(network.hypotheses, dict)
    return Hypotheses.about(rows, network.hypotheses, network.noise)
