"""Learning under a subspace constraint, against its formula and against central projection."""

from __future__ import annotations

import numpy as np

from peer.experiments.bench import Bench
from peer.experiments.findings import Chart, Findings, level
from peer.experiments.talk import streams
from peer.seeds import generator

_WIDTH, _MISFIT = 5, 0.03


def reproduce(bench: Bench) -> Findings:
    agents, degree, step = bench.pick((6, 4, 0.03), (12, 6, 0.015), (12, 6, 0.01))
    rounds, repeats = bench.pick(800, 3500, 12_000), 10
    random = generator(bench.seed, "subspace")
    # Each weight is a linear function of where the agent is.
    trend = np.column_stack([np.ones(agents), np.linspace(-1, 1, agents)])
    tasks = trend @ random.normal(size=(2, _WIDTH)) / 3
    tasks += _MISFIT * random.normal(size=tasks.shape)
    powers, noises = random.uniform(0.8, 1.2, agents), random.uniform(0.05, 0.15, agents)
    model = streams.LinearTasks(tasks, powers, noises)

    basis = np.kron(np.linalg.qr(trend)[0], np.eye(_WIDTH))
    optimum, formula = _theory(model, basis, step)
    bench.say(f"subspace, {rounds} rounds")
    table = dict(zip(streams.agent_names(agents), trend.tolist(), strict=True))
    options = {"subspace": table, "graph": f"regular:{degree}", "step": step, "rounds": rounds}
    ours = streams.deviation(model.run(bench, random, algorithm="subspace", **options), optimum)
    runs = (_projected(model, basis, step, rounds, random) for _ in range(repeats))
    central = np.mean([streams.deviation(paths, optimum) for paths in runs], axis=0)

    found, claim = streams.steady(ours, step), "The steady-state deviation is within 1 dB of"
    claims = [
        streams.within_a_decibel(f"{claim} the formula", "Vlaski's formula", found, formula),
        streams.within_a_decibel(
            f"{claim} centralised projection",
            "Projected stochastic gradient",
            found,
            streams.steady(central, step),
        ),
    ]
    series = [
        streams.smoothed("decentralised", ours),
        streams.smoothed(f"centralised, mean of {repeats}", central),
        level("formula", formula, [0, rounds]),
    ]
    chart = Chart("subspace", "Distance from the constrained optimum", "round", "MSD (dB)", series)
    method = (
        f"{agents} agents of degree {degree}, {_WIDTH} weights that are linear in position up to "
        f"a scatter of {_MISFIT}, step {step}, one row a round for {rounds} rounds."
    )
    return Findings(claims, [chart], method)


def _theory(model: streams.LinearTasks, basis: np.ndarray, step: float) -> tuple[np.ndarray, float]:
    """The constrained optimum, and step / 2N x Tr((U'HU)^-1 U'SU) in dB."""
    from scipy.linalg import block_diag

    hessian, eye = np.diag(np.repeat(model.powers, _WIDTH)), np.eye(_WIDTH)
    reduced = basis.T @ hessian @ basis
    optimum = basis @ np.linalg.solve(reduced, basis.T @ hessian @ model.tasks.ravel())
    optimum = optimum.reshape(model.tasks.shape)
    # The gradient's covariance, from the fourth moments of Gaussian rows.
    scatter = [
        power * noise * eye + power**2 * (np.outer(miss, miss) + miss @ miss * eye)
        for power, noise, miss in zip(
            model.powers, model.noises, model.tasks - optimum, strict=True
        )
    ]
    trace = np.trace(np.linalg.solve(reduced, basis.T @ block_diag(*scatter) @ basis))
    return optimum, streams.decibels(step / (2 * len(optimum)) * trace)


def _projected(
    model: streams.LinearTasks,
    basis: np.ndarray,
    step: float,
    rounds: int,
    random: np.random.Generator,
) -> np.ndarray:
    weights, paths = np.zeros(model.tasks.shape), []
    for x, y in zip(*model.draw(rounds, random), strict=True):
        moved = weights + step * x * (y - (x * weights).sum(axis=1))[:, None]
        weights = (basis @ (basis.T @ moved.ravel())).reshape(weights.shape)
        paths.append(weights)
    return streams.thinned(paths)
