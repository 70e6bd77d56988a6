"""Multitask learning on tasks from a Markov random field: its optimum, and the choice of eta."""

from __future__ import annotations

import numpy as np

from peer.experiments.bench import Bench
from peer.experiments.findings import Chart, Claim, Findings, Series, level
from peer.experiments.talk import streams
from peer.graph.laplacian import laplacian, smooth_tasks
from peer.graph.topologies import named_graph
from peer.seeds import generator

_WIDTH, _SMOOTHNESS, _FEW_ROWS, _EXACT_ETA, _TOLERANCE = 5, 100.0, 20, 1.0, 0.01


def reproduce(bench: Bench) -> Findings:
    agents, step, rounds = bench.pick((6, 0.04, 400), (10, 0.02, 1200), (16, 0.02, 2000))
    etas = bench.pick((0, 1, 12), (0, 0.3, 1, 3, 20), (0, 0.1, 0.3, 1, 3, 10, 20))
    random = generator(bench.seed, "smoothness")
    graph = named_graph("ring", streams.agent_names(agents))
    tasks = random.normal(size=_WIDTH) / 3 + smooth_tasks(graph, _WIDTH, _SMOOTHNESS, random)
    model, coupling = streams.LinearTasks(tasks, np.ones(agents), np.ones(agents)), laplacian(graph)

    total, variance = [], []
    for eta in etas:
        bench.say(f"eta = {eta}")
        paths = model.run(
            bench, random, algorithm="multitask", graph="ring", eta=eta, step=step, rounds=rounds
        )
        optimum = np.linalg.solve(np.eye(agents) + eta * coupling, tasks)
        total.append(streams.steady(streams.deviation(paths, tasks), step))
        variance.append(streams.steady(streams.deviation(paths, optimum), step))
    best = int(np.argmin(total))
    spread, bias = np.array([_steady_state(tasks, eta * coupling, step) for eta in etas]).T
    predicted = 10 * np.log10(spread + bias)
    apart = float(np.abs(predicted - total).max())
    claims = [
        _optimum(bench, model, coupling, random),
        Claim(
            "The variance about the regularised optimum falls as eta grows",
            "Vlaski: the first term of the MSD",
            ", ".join(f"{each:.1f}" for each in variance) + " dB",
            bool(np.polyfit(range(len(etas)), variance, 1)[0] < 0 and variance[-1] < variance[0]),
        ),
        Claim(
            "The deviation is within 1 dB of the variance plus the squared bias",
            "The MSD's two terms, in closed form: " + ", ".join(f"{x:.1f}" for x in predicted),
            ", ".join(f"{each:.1f}" for each in total) + f" dB: at most {apart:.2f} dB apart",
            apart <= 1,
        ),
        Claim(
            "A moderate eta beats both going alone and nearly one shared model",
            "Vlaski: the trade-off in eta",
            f"{total[best]:.1f} dB at eta {etas[best]}; {total[0]:.1f} dB at 0; "
            f"{total[-1]:.1f} dB at {etas[-1]}",
            0 < best < len(etas) - 1,
        ),
    ]
    series = [
        Series("deviation from the true tasks", etas[1:], total[1:]),
        Series("closed form", etas[1:], predicted[1:], "dashed"),
        Series("variance", etas[1:], variance[1:]),
        Series("squared bias (closed form)", etas[1:], 10 * np.log10(bias[1:])),
        level("alone", total[0], etas[1:]),
    ]
    chart = Chart("smoothness", "Variance against bias", "eta", "MSD (dB)", series, "log")
    method = (
        f"A ring of {agents} agents, {_WIDTH} weights from a field of precision {_SMOOTHNESS:g} x "
        f"Laplacian, unit noise, step {step}, one row a round for {rounds} rounds. The optimum is "
        f"checked on {_FEW_ROWS} rows a site with the default step."
    )
    return Findings(claims, [chart], method)


def _steady_state(tasks: np.ndarray, pull: np.ndarray, step: float) -> tuple[float, float]:
    """The recursion's variance and squared bias, for white Gaussian rows and unit noise.

    With A = I - step x pull, the errors' means m and covariances C, summed over the d weights, obey
    m = A ((1 - step) m + tasks) - tasks, and C = A ((1 - step)^2 C + step^2 diag(noise)) A, where
    the gradient's noise at agent k is d + (d + 1) (C_kk + |m_k|^2).
    """
    (agents, width), eye = tasks.shape, np.eye(len(tasks))
    mixing = eye - step * pull
    bias = np.square(np.linalg.solve(eye - (1 - step) * mixing, (mixing - eye) @ tasks)).sum(axis=1)
    both, diagonal = np.kron(mixing, mixing), np.diag(eye.ravel())
    carried = (1 - step) ** 2 * both + step**2 * (width + 1) * both @ diagonal
    added = step**2 * both @ np.diag(width + (width + 1) * bias).ravel()
    covariance = np.linalg.solve(np.eye(agents**2) - carried, added).reshape(agents, agents)
    return float(covariance.trace() / agents), float(bias.mean())


def _optimum(
    bench: Bench, model: streams.LinearTasks, coupling: np.ndarray, random: np.random.Generator
) -> Claim:
    from scipy.linalg import block_diag

    x, y = model.draw(_FEW_ROWS, random)
    hessian = block_diag(*np.einsum("nki,nkj->kij", x, x)) / _FEW_ROWS
    pulled = hessian + _EXACT_ETA * np.kron(coupling, np.eye(_WIDTH))
    exact = np.linalg.solve(pulled, np.einsum("nki,nk->ki", x, y).ravel() / _FEW_ROWS)
    options = {"eta": _EXACT_ETA, "graph": "ring", "rounds": bench.pick(400, None, None)}
    plan = bench.plan(streams.tables_of(x, y), algorithm="multitask", **streams.PLAIN, **options)
    found = np.concatenate([point.coefficients for point in streams.points_of(bench.run(plan))])
    error = float(np.linalg.norm(found - exact) / np.linalg.norm(exact))
    return Claim(
        f"The agents reach the regularised optimum, within {_TOLERANCE:.0%}",
        "The closed form (H + eta L)^-1 r",
        f"relative error {error:.1e}",
        error <= _TOLERANCE,
    )
