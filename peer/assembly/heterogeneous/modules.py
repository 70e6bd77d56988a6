"""Diffusion and Dif-MAML rules for torch modules."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from peer.algorithms.heterogeneous.diffusion import Diffusion
from peer.algorithms.rule import Roster, Rule
from peer.assembly import neural
from peer.assembly.heterogeneous.links import weighting_of
from peer.assembly.heterogeneous.regressions import schedule_of
from peer.config.network import Network
from peer.data.rows import Labels, Rows, Site
from peer.errors import BaygoError
from peer.models.design import feature_of
from peer.models.point.episodes import Episodes

_RATE, _BATCH, _LOCAL_STEPS, _ROUNDS = 0.003, 64, 20, 100
_META_RATE, _META_ROUNDS = 0.003, 1000
_INNER_STEP_WAYS = 0.4  # new classes are learned from nothing, and their loss levels off


def prepare(network: Network, sites: Mapping[str, Site]) -> Network:
    if not network.intercept:
        raise BaygoError("--no-intercept is for linear and logistic models")
    if (network.step or 0) > 1:
        raise BaygoError("a torch module's --step is Adam's, and must be at most 1, such as 0.003")
    if network.algorithm == "dif-maml":
        network = _prepare_tasks(network, sites)
    network = network.changed(rounds=network.rounds or _ROUNDS)
    inputs = {name: _inputs(network, site) for name, site in sites.items()}
    if network.ways:
        # The classes' own names play no part, so no site need know another's.
        inputs = {
            name: replace(each, rows=Rows(each.rows.features)) for name, each in inputs.items()
        }
    return neural.prepare(network, inputs)


def _prepare_tasks(network: Network, sites: Mapping[str, Site]) -> Network:
    if not network.is_neural:
        if network.model not in ("linear", "logistic"):
            raise BaygoError("dif-maml takes mlp or a torch module of your own")
        # A regression is the module with no hidden layer.
        network = network.changed(model="mlp", hidden=())
    if network.ways:
        if network.test and not network.test.endswith(".safetensors"):
            raise BaygoError("with --ways there are no classes to --test on until `baygo adapt`")
        if not all(isinstance(site.rows.target, Labels) for site in sites.values()):
            raise BaygoError(f"--ways needs classes: name {network.target} in --categorical")
        network = network.changed(classes=tuple(f"way {n + 1}" for n in range(network.ways)))
    if len(sites) == len(network.members) and not any(
        _episodes(network, site.rows).rows for site in sites.values()
    ):
        what = f"{network.ways} classes in one task, each" if network.ways else "a task"
        raise BaygoError(
            f"no site has {what} with {network.shots} rows to adapt to (--shots) and "
            f"{network.queries or network.shots} more to judge by (--queries)"
        )
    levels = {name: each for name, each in network.levels.items() if not _is_task(network, name)}
    return network.changed(levels=levels, rounds=network.rounds or _META_ROUNDS)


def specification(network: Network, site: Site, factory: Any = None) -> dict[str, Any]:
    return neural.specification(network, _inputs(network, site), factory)


def build_rule(network: Network, site: Site, roster: Roster, factory: Any = None) -> Rule:
    from peer.models.neural.device import limit_threads
    from peer.models.neural.point.descent import (
        DescentOptions,
        MetaCost,
        MetaDescent,
        NeuralDescent,
    )
    from peer.models.neural.point.maml import Adaptation, natural_step

    limit_threads(network.threads or 1)
    inputs, steps = _inputs(network, site), network.local_steps
    rate = network.step or network.learning_rate
    architecture = neural.architecture_of(network, inputs, factory)
    if network.algorithm == "diffusion":
        steps = _LOCAL_STEPS if steps is None else steps
        options = DescentOptions(rate or _RATE, steps, network.batch or _BATCH)
        descent = NeuralDescent(architecture, inputs.rows, options, site.id)
    else:
        inner_step = network.inner_step or (
            _INNER_STEP_WAYS if network.ways else natural_step(architecture)
        )
        adaptation = Adaptation(inner_step, network.inner_steps)
        cost = MetaCost(_episodes(network, site.rows), adaptation, not network.first_order)
        options = DescentOptions(rate or _META_RATE, 1 if steps is None else steps, network.tasks)
        descent = MetaDescent(architecture, inputs.rows, options, site.id, cost)
    schedule = schedule_of(network, {"too few in a task or class": len(site.rows) - descent.rows})
    return Diffusion(descent, roster, schedule, weighting_of(network, site.id))


def _is_task(network: Network, column: str) -> bool:
    return network.task is not None and column.casefold() == network.task.strip().casefold()


def _inputs(network: Network, site: Site) -> Site:
    """Without the task's column, which a new task would have no use for."""
    features = {n: each for n, each in site.rows.features.items() if not _is_task(network, n)}
    return replace(site, rows=Rows(features, site.rows.target))


def _episodes(network: Network, rows: Rows) -> Episodes:
    task = None
    if network.task and not (network.site and _is_task(network, network.site)):
        try:
            task = feature_of(rows, network.task.strip())
        except KeyError:
            raise BaygoError(
                f"the task's column, {network.task}, was not read: name the others in --features"
            ) from None
    assert rows.target is not None
    return Episodes(
        task, rows.target, network.ways, network.shots, network.queries or network.shots
    )
