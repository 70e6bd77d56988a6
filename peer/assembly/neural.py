"""Rules for neural models. torch is imported only when a network is built."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from math import prod
from typing import Any

import numpy as np

from peer.algorithms.neural.budget import Budget
from peer.algorithms.neural.rule import TemperedRule, TemperedSettings
from peer.algorithms.pooling import pooling_rule
from peer.algorithms.rule import Roster, Rule
from peer.assembly.checks import check_levels, check_sites
from peer.assembly.small import fixed_layout
from peer.config.network import Network
from peer.data.rows import Labels, Rows, Site
from peer.errors import BaygoError
from peer.models.neural.architecture import Architecture, Factory, Perceptron, import_factory
from peer.models.neural.encoding import Encoding

_BATCH = 128
# By the prior's centre. One on zero also has the random start to wear away, so it is narrower.
_PRIOR_VARIANCE = {"start": 0.4, "zero": 0.07}
_PAPER_RATE, _PAPER_BATCH, _PAPER_PRIOR_VARIANCE, _PAPER_ROUNDS = 0.001, 1024, 1.0, 15
_PRIOR_VARIANCES = (1e-8, 1e4)
MOST_MLP_WEIGHTS = 200_000_000
MOST_CLASSES = 10_000


def prepare(network: Network, sites: Mapping[str, Site]) -> Network:
    if find_spec("torch") is None:
        raise BaygoError("neural models need torch: install baygo with its extra, [neural]")
    least, most = _PRIOR_VARIANCES
    if not least <= (network.prior_variance or 1) <= most:
        raise BaygoError(f"a neural model's --prior-variance is from {least:g} to {most:g}")
    if network.noise is not None and network.classes:
        raise BaygoError(f"{network.target} is categorical, so it has no --noise")
    arrays = {
        name: column
        for site in sites.values()
        for name, column in site.rows.features.items()
        if isinstance(column, np.ndarray) and column.ndim > 1
    }
    integers = [
        column.dtype.kind in "iu" and column.dtype != np.uint8 for column in arrays.values()
    ]
    network = network.changed(
        shapes={name: column.shape[1:] for name, column in arrays.items()} | network.shapes,
        tokens=network.tokens
        or (not network.standardise and integers == [True] and network.model != "mlp"),
    )
    check_sites(network, sites, check_rows)
    if network.algorithm == "baygo":
        return network
    return network.changed(rounds=network.rounds or _PAPER_ROUNDS)


def check_rows(network: Network, rows: Rows) -> None:
    """Refuses rows that the model could not take, before they are stored."""
    encoding, target = _encoding(network, rows), rows.target
    if not prod(encoding.shape):
        raise BaygoError("a neural model needs at least one feature")
    if isinstance(target, Labels):
        if not 2 <= len(encoding.classes) <= MOST_CLASSES:
            raise BaygoError(
                f"a neural model needs from 2 to {MOST_CLASSES:,} classes of {network.target}, "
                f"not {len(encoding.classes):,}. A lone agent takes them from `classes` in its file"
            )
    elif target is not None and target.ndim > 1:
        raise BaygoError(f"{network.target} holds arrays; a target is one number or class a row")
    check_levels(network, rows)
    if len(rows):
        encoding.raw(rows[:1])
    size = Perceptron(network.hidden).size(encoding)
    if network.model == "mlp" and size > MOST_MLP_WEIGHTS:
        raise BaygoError(f"mlp would have {size:,} weights; the limit is {MOST_MLP_WEIGHTS:,}")


def specification(network: Network, site: Site, factory: Factory | None = None) -> dict[str, Any]:
    built = architecture_of(network.changed(device="cpu"), site, factory).build()
    keys = {"seed", "noise", "prior_variance", "prior_centre", "tempering", "standardise", "shapes"}
    described = {"parameter layout": built.signature, "initial weights": built.checksum()}
    return network.model_dump(mode="json", include=keys) | described


def build_rule(
    network: Network, site: Site, roster: Roster, factory: Factory | None = None
) -> Rule:
    from peer.models.neural.device import limit_threads
    from peer.models.neural.training import TemperedTrainer, TrainingOptions
    from peer.models.neural.variational import Variational, VariationalOptions

    limit_threads(network.threads or 1)
    architecture = architecture_of(network, site, factory)
    if network.algorithm != "baygo":
        paper = VariationalOptions(
            rate=network.learning_rate or _PAPER_RATE,
            batch=network.batch or _PAPER_BATCH,
            prior_variance=network.prior_variance or _PAPER_PRIOR_VARIANCE,
            share=network.round_share,
            steps=network.local_steps,
            noise=network.noise,
        )
        return pooling_rule(Variational(architecture, paper, site.rows, site.id), network, roster)
    centre = network.prior_centre or ("start" if network.model == "mlp" else "zero")
    options = TrainingOptions(
        rate=network.learning_rate,
        batch=network.batch or _BATCH,
        prior_variance=network.prior_variance or _PRIOR_VARIANCE[centre],
        about_zero=centre == "zero",
        tempering=network.tempering,
        noise=network.noise,
    )
    settings = TemperedSettings(
        budget=Budget(options.batch, network.local_steps, network.rounds),
        tempering=network.tempering,
        quantisation=network.quantisation,
        min_rows=network.min_rows,
        seed=network.seed,
    )
    return TemperedRule(TemperedTrainer(architecture, options), site.rows, roster, settings)


def _encoding(network: Network, rows: Rows) -> Encoding:
    plain = {name: column for name, column in rows.features.items() if name not in network.shapes}
    return Encoding(
        layout=fixed_layout(network, Rows(plain)),
        arrays=dict(sorted(network.shapes.items())),
        classes=network.classes or (),
        standardise=network.standardise,
        tokens=network.tokens and not plain,
    )


def architecture_of(network: Network, site: Site, factory: Factory | None) -> Architecture:
    from peer.models.neural.device import choose_device

    name = network.model or "mlp"
    if factory is None:
        factory = Perceptron(network.hidden) if name == "mlp" else import_factory(name)
    encoding, device = _encoding(network, site.rows), choose_device(network.device)
    return Architecture(name, factory, encoding, network.seed, device)
