"""Diffusion, multitask and subspace rules for least squares and logistic regression."""

from __future__ import annotations

from collections.abc import Mapping
from hashlib import blake2b
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from peer.algorithms.heterogeneous.diffusion import Diffusion
from peer.algorithms.heterogeneous.multitask import Multitask, candidates, replicas_for
from peer.algorithms.heterogeneous.schedule import LearningRateSchedule
from peer.algorithms.heterogeneous.subspace import Subspace
from peer.algorithms.rule import Roster, Rule
from peer.assembly import small
from peer.assembly.checks import check_levels, check_sites
from peer.assembly.heterogeneous.bases import basis_of, read_basis
from peer.assembly.heterogeneous.links import graph_of, weighting_of
from peer.config.network import Network
from peer.data.rows import Rows, Site
from peer.errors import BaygoError
from peer.graph.subspace import design_blocks
from peer.models.design import Design
from peer.models.point.linear import coefficient_names
from peer.models.point.preconditioner import Preconditioner, RegressionForm
from peer.models.point.regression import Regression

_ROUNDS, _MOST_ROUNDS, _BATCH, _DECAY = 1000, 20_000, 2048, 0.01
# Every agent holds each member's covariance of the terms: 32 MB at the limit.
_MOST_MOMENTS = 4_000_000


def prepare(network: Network, sites: Mapping[str, Site]) -> Network:
    if network.model not in ("linear", "logistic"):
        also = ", or a neural one" if network.algorithm == "diffusion" else ""
        raise BaygoError(f"{network.algorithm} takes a linear or logistic model{also}")
    check_sites(network, sites, _check_rows)
    form = _form(network, next(iter(sites.values())).rows)
    if not form.width:
        raise BaygoError("without an intercept the model needs a feature")
    if len(network.members) * form.width**2 / 2 > _MOST_MOMENTS:
        raise BaygoError(
            f"{form.width:,} terms at {len(network.members):,} sites are too many: sites times "
            f"terms squared may be at most {2 * _MOST_MOMENTS:,}"
        )
    if network.step and network.eta and network.step * network.eta * _degree(network) > 1 + 1e-9:
        raise BaygoError(
            f"a step of {network.step:g} is unstable with eta {network.eta:g}: an agent's weight "
            f"on itself turns negative above {1 / (network.eta * _degree(network)):.3g}"
        )
    if network.step and len(sites) == len(network.members):
        site_moments = [form.moments(site.rows) for site in sites.values()]
        Preconditioner.of(form, np.array(site_moments)).check(network.step)
    # The slowest mode needs rounds in proportion to this.
    slowness = (network.eta or 0) * _degree(network) / form.likelihood.curvature_bound
    if network.algorithm == "subspace":
        if isinstance(network.subspace, Path):
            network = network.changed(subspace=read_basis(network, network.subspace))
        basis = basis_of(network, _names(form))
        if network.rounds is None or len(sites) == len(network.members):
            slowness = 1 / (1 - design_blocks(graph_of(network), basis).rate)
    rounds = min(_ROUNDS * ceil(max(slowness, 1) / 40), _MOST_ROUNDS)
    return network.changed(rounds=network.rounds or rounds)


def _check_rows(network: Network, rows: Rows) -> None:
    small.check_rows(network, rows)
    if network.model == "logistic" and len(network.classes or ()) < 2:
        raise BaygoError(
            f"{network.target} needs two classes or more. A lone agent takes them from "
            "`classes` in its network file"
        )
    check_levels(network, rows)


def specification(network: Network, site: Site, factory: Any = None) -> dict[str, Any]:
    own: dict[str, Any] = {"standardise": network.standardise, "batch": network.batch}
    if network.algorithm == "subspace":
        basis = basis_of(network, _names(_form(network, site.rows)))
        content = basis.tobytes() + repr(graph_of(network)).encode()
        own["subspace and graph"] = blake2b(content, digest_size=8).hexdigest()
    return own


def build_rule(network: Network, site: Site, roster: Roster, factory: Any = None) -> Rule:
    form, rows = _form(network, site.rows), site.rows
    schedule = schedule_of(network, {})
    if network.algorithm == "multitask":
        degree = _degree(network)
        etas = (
            candidates(degree, form.likelihood.curvature_bound)
            if network.eta is None
            else [network.eta]
        )
        bank = Regression(
            form, rows, network.step, network.seed, site.id, replicas_for(etas, degree)
        )
        return Multitask(bank, roster, schedule, etas, _edges(network, site.id))
    descent = Regression(form, rows, network.step, network.seed, site.id)
    if network.algorithm == "subspace":
        return Subspace(
            descent, roster, schedule, graph_of(network), basis_of(network, _names(form))
        )
    return Diffusion(descent, roster, schedule, weighting_of(network, site.id))


def schedule_of(network: Network, left_out: Mapping[str, int]) -> LearningRateSchedule:
    assert network.rounds is not None
    decay = network.cooling or (1.0 if network.step else _DECAY)
    reasons = {reason: count for reason, count in left_out.items() if count}
    return LearningRateSchedule(network.rounds, decay, reasons)


def _form(network: Network, rows: Rows) -> RegressionForm:
    layout = small.fixed_layout(network, rows)
    kept = np.flatnonzero(~layout.references | (not network.intercept))
    design = Design(layout, kept, np.zeros(len(kept)))
    classes = network.classes or () if network.model == "logistic" else ()
    batch = network.batch or _BATCH
    return RegressionForm(design, classes, network.intercept, network.standardise, batch)


def _names(form: RegressionForm) -> list[str]:
    return coefficient_names(form.design, form.classes, form.intercept)


def _edges(network: Network, agent: str) -> dict[str, float]:
    given = network.weights.get(agent, {}) if isinstance(network.weights, dict) else {}
    return {name: given.get(name, 1.0) for name in network.members[agent].neighbours or ()}


def _degree(network: Network) -> float:
    return max(sum(_edges(network, agent).values()) for agent in network.members)
