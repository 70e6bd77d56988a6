"""Dif-MAML on sine waves and on Omniglot, against centralised MAML and going alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from peer.data.rows import Labels, Rows
from peer.experiments.bench import Bench, data_file
from peer.experiments.findings import Chart, Claim, Findings, Series
from peer.models.neural.point.estimate import NeuralPoint
from peer.models.scoring import score
from peer.seeds import generator

Table = dict[str, np.ndarray]

_AGENTS, _TASKS_A_ROUND, _WAYS, _SINE_SHOTS = 4, 2, 5, 10
_SOURCE = "Kayaalp, Vlaski and Sayed, as shown in the talk"
_OMNIGLOT = (
    "Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015) as the arrays `images` (28 x 28, uint8), "
    "`alphabet`, `character` and `is_evaluation`"
)


@dataclass(frozen=True)
class _Task:
    examples: Rows
    queries: Rows


def reproduce(bench: Bench) -> Findings:
    with np.load(data_file("omniglot/omniglot28.npz", _OMNIGLOT), allow_pickle=False) as archive:
        arrays = {name: archive[name] for name in archive.files}
    parts = [_omniglot(bench, arrays), _sines(bench)]
    doubt = None if bench.size == "full" else "training has hardly begun; --full decides"
    return Findings(
        [replace(claim, doubt=doubt) for part in parts for claim in part.claims],
        [chart for part in parts for chart in part.charts],
        f"A ring of {_AGENTS} agents that each draw {_TASKS_A_ROUND} tasks a round; second order, "
        "one inner step. Centralised MAML has all their rows and draws as many tasks as they all "
        "do. " + " ".join(part.method for part in parts),
    )


def _train(bench: Bench, tables: Sequence[Table], **options: Any) -> dict[str, list[NeuralPoint]]:
    def launches(some: Sequence[Table], tasks: int) -> list[NeuralPoint]:
        named = {f"a{number + 1}": table for number, table in enumerate(some)}
        plan = bench.plan(named, algorithm="dif-maml", graph="ring", tasks=tasks, **options)
        return [cast(NeuralPoint, each.posterior) for each in bench.run(plan).agents.values()]

    pooled = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    return {
        "Dif-MAML": launches(tables, _TASKS_A_ROUND),
        "centralised": launches([pooled], _TASKS_A_ROUND * len(tables)),
        "alone": [launches([table], _TASKS_A_ROUND)[0] for table in tables],
    }


def _scores(
    models: Sequence[NeuralPoint], tasks: Sequence[_Task], measure: str, steps: int = 1
) -> np.ndarray:
    """By task. The agents take the tasks in turn."""
    adapted = (
        models[n % len(models)].adapted(task.examples, steps) for n, task in enumerate(tasks)
    )
    pairs = zip(adapted, tasks, strict=True)
    return np.array([score(model, task.queries)[measure] for model, task in pairs])


def _omniglot(bench: Bench, arrays: Table) -> Findings:
    rounds, count = bench.pick((2, 4), (25, 60), (600, 600))
    images, characters, unseen = arrays["images"], arrays["character"], arrays["is_evaluation"] > 0
    owners = np.where(unseen, -1, arrays["alphabet"] % _AGENTS)
    tables = [
        {"image": images[owners == k], "label": characters[owners == k]} for k in range(_AGENTS)
    ]
    classes = [images[characters == each] for each in np.unique(characters[unseen])]
    options = {"target": "label", "categorical": "label", "ways": _WAYS, "queries": 5}
    options |= {"model": "peer.models.neural.point.convnet:convnet"}
    claims, accuracies = [], {}
    for shots in (1, 5):
        bench.say(f"Omniglot, {shots}-shot")
        random = generator(bench.seed, "omniglot", shots)
        tasks = [_characters(classes, shots, random) for _ in range(count)]
        trained = _train(
            bench, tables, shots=shots, rounds=rounds, step=0.005, cooling=0.03, **options
        )
        found = {name: 100 * _scores(each, tasks, "accuracy") for name, each in trained.items()}
        ours, central, alone = accuracies[shots] = [float(each.mean()) for each in found.values()]
        bench.say(f"Dif-MAML {ours:.1f}%, centralised {central:.1f}%, alone {alone:.1f}%")
        margin = 1.96 * np.std(found["Dif-MAML"] - found["centralised"]) / count**0.5
        what = f"Omniglot, {_WAYS}-way {shots}-shot: Dif-MAML is"
        claims += [
            Claim(
                f"{what} within 2 points of centralised MAML",
                _SOURCE,
                f"{ours:.1f}% against {central:.1f}% (the difference is good to {margin:.1f})",
                ours >= central - 2,
            ),
            Claim(
                f"{what} above going alone",
                _SOURCE,
                f"{ours:.1f}% against {alone:.1f}%",
                ours > alone,
            ),
        ]
    if bench.size == "full":
        claims.append(
            Claim(f"{what} at least 90% right", "BayGO's own target", f"{ours:.1f}%", ours >= 90)
        )
    series = [
        Series(name, list(accuracies), [each[at] for each in accuracies.values()], "points")
        for at, name in enumerate(found)
    ]
    chart = Chart("few-shot-omniglot", "Unseen alphabets", "shots", "accuracy (%)", series)
    method = (
        f"Omniglot: agents hold different background alphabets; four convolutions of 32 filters, "
        f"{rounds} rounds; {count} tasks from the evaluation alphabets, each query predicted "
        "without the others. Only the full setting trains long enough to be held to 90%."
    )
    return Findings(claims, [chart], method)


def _characters(classes: Sequence[np.ndarray], shots: int, random: np.random.Generator) -> _Task:
    chosen = random.choice(len(classes), _WAYS, replace=False)
    drawn = np.array([random.permutation(classes[each])[: shots + 10] for each in chosen])

    def rows(images: np.ndarray) -> Rows:
        labels = Labels(np.repeat(np.arange(_WAYS), images.shape[1]), tuple(map(str, chosen)))
        return Rows({"image": np.concatenate(list(images))}, labels)

    return _Task(rows(drawn[:, :shots]), rows(drawn[:, shots:]))


def _sines(bench: Bench) -> Findings:
    bench.say("sine waves")
    rounds, count, steps = *bench.pick((30, 8), (200, 60), (2000, 400)), (1, 2, 5, 10)
    random, edges = generator(bench.seed, "sines"), np.linspace(0.1, 5, _AGENTS + 1)

    def waves(tasks: int, points: int, low: float, high: float) -> Table:
        x = random.uniform(-5, 5, (tasks, points))
        amplitude, phase = random.uniform([low, 0], [high, np.pi], (tasks, 2)).T[..., None]
        y = amplitude * np.sin(x + phase)
        return {"x": x.ravel(), "y": y.ravel(), "wave": np.repeat(np.arange(tasks), points)}

    tables = [waves(200, 40, *edges[k : k + 2]) for k in range(_AGENTS)]
    for number, table in enumerate(tables):
        table["wave"] += 200 * number
    tests = (waves(1, _SINE_SHOTS + 50, edges[0], edges[-1]) for _ in range(count))
    whole = [Rows({"x": each["x"]}, each["y"]) for each in tests]
    tasks = [_Task(rows[:_SINE_SHOTS], rows[_SINE_SHOTS:]) for rows in whole]
    options = {"target": "y", "task": "wave", "model": "mlp", "hidden": (40, 40), "step": 0.005}
    trained = _train(bench, tables, shots=_SINE_SHOTS, rounds=rounds, cooling=0.1, **options)
    errors = {
        name: [float(np.mean(_scores(each, tasks, "rmse", taken) ** 2)) for taken in steps]
        for name, each in trained.items()
    }
    ours, central, alone = (each[0] for each in errors.values())
    what = "Sine waves: after one step, Dif-MAML's squared error is"
    claims = [
        Claim(
            f"{what} below going alone", _SOURCE, f"{ours:.2f} against {alone:.2f}", ours < alone
        ),
        Claim(
            f"{what} within 10% of centralised MAML's",
            _SOURCE,
            f"{ours:.2f} against {central:.2f} centralised",
            ours <= 1.1 * central,
        ),
    ]
    series = [Series(name, steps, each) for name, each in errors.items()]
    chart = Chart("few-shot-sine", "New sine waves", "gradient steps", "mean squared error", series)
    method = (
        f"Sine waves: each agent has 200 from its own quarter of the amplitudes 0.1 to 5; two "
        f"hidden layers of 40, {_SINE_SHOTS} shots, {rounds} rounds; {count} waves of any size."
    )
    return Findings(claims, [chart], method)
