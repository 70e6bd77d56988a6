"""Diffusion LMS: its steady state against theory, and when it beats going alone."""

from __future__ import annotations

import numpy as np

from peer.experiments.bench import Bench
from peer.experiments.findings import Chart, Claim, Findings, level
from peer.experiments.talk import streams
from peer.seeds import generator

_WIDTH, _SPREAD = 10, 0.1


def reproduce(bench: Bench) -> Findings:
    agents, step = bench.pick((3, 0.03), (10, 0.02), (10, 0.01))
    rounds, short = bench.pick((600, 280), (2500, 600), (12_000, 2000))
    random = generator(bench.seed, "diffusion")
    powers, noises = random.uniform(0.8, 1.2, agents), random.uniform(0.05, 0.15, agents)
    same = np.tile(random.normal(size=_WIDTH) / _WIDTH**0.5, (agents, 1))
    differing = same + _SPREAD * random.normal(size=same.shape)

    def curve(tasks: np.ndarray, length: int, **options: object) -> np.ndarray:
        bench.say(f"{options['algorithm']}, {length} rounds")
        model = streams.LinearTasks(tasks, powers, noises)
        return streams.deviation(
            model.run(bench, random, step=step, rounds=length, **options), tasks
        )

    # With eta = 0 no agent takes anything from another.
    alone = {"algorithm": "multitask", "eta": 0}
    curves = {
        "diffusion, one task": curve(same, rounds, algorithm="diffusion"),
        "alone, one task": curve(same, short, **alone),
        "diffusion, tasks differ": curve(differing, short, algorithm="diffusion"),
        "alone, tasks differ": curve(differing, short, **alone),
    }
    shared, lone, averaged, own = (streams.steady(each, step) for each in curves.values())
    # step / 2K x Tr((sum of Hessians)^-1 (sum of gradient noise covariances))
    theory = streams.decibels(step / (2 * agents) * _WIDTH * (noises @ powers) / powers.sum())
    claims = [
        streams.within_a_decibel(
            "The steady-state mean-square deviation is within 1 dB of theory",
            "Vlaski's formula, for one shared model",
            shared,
            theory,
        ),
        Claim(
            "Diffusion beats going alone when the tasks agree",
            "Vlaski: averaging helps in homogeneous networks",
            f"{shared:.1f} dB against {lone:.1f} dB",
            shared < lone,
        ),
        Claim(
            "Diffusion loses to going alone when the tasks differ",
            "Vlaski: and only there",
            f"{averaged:.1f} dB against {own:.1f} dB",
            averaged > own,
        ),
    ]
    series = [streams.smoothed(label, each) for label, each in curves.items()]
    series.append(level("theory", theory, [0, rounds]))
    chart = Chart("diffusion", "Distance from each agent's own task", "round", "MSD (dB)", series)
    method = (
        f"{agents} agents, {_WIDTH} weights, Metropolis weights, step {step}, one row a round for "
        f"{rounds} rounds ({short} for the comparisons). Differing tasks scatter with sd {_SPREAD}."
    )
    return Findings(claims, [chart], method)
