"""Social learning: nine agents each see one ninth of a digit, and decide together over time."""

from __future__ import annotations

from itertools import pairwise, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np

from peer.data.columns import Columns
from peer.data.rows import Labels, Rows
from peer.data.sources import read_rows
from peer.experiments.bench import Bench
from peer.experiments.findings import Chart, Claim, Findings, Series, level
from peer.models.point.decisions import Decisions
from peer.seeds import generator
from peer.study.outcome import Outcome

_SOURCE = "Bordignon, Vlaski, Matta and Sayed, as shown in the talk"
_SPANS = tuple(pairwise((0, 9, 19, 28)))
_HIDDEN = ((128,), (64, 32))  # agents take these in turn
_FIXED, _CHANGING, _FORGETTING = 15, 30, 0.2


def reproduce(bench: Bench) -> Findings:
    spells, training = bench.pick((4, 2), (50, 8), (200, 20))
    test = read_rows("mnist", Columns(target="label", categorical=("label",)))[0]
    views = {
        f"a{number + 1}": {"patch": patch, "hidden": _HIDDEN[number % 2]}
        for number, patch in enumerate(product(_SPANS, _SPANS))
    }

    def run(length: int, **options: Any) -> tuple[Outcome, np.ndarray]:
        """Also each agent's error at each time in a spell of one digit."""
        bench.say(f"{spells} spells of {length} images")
        images, digits = _spells(test, spells, length, generator(bench.seed, "digits", length))
        with TemporaryDirectory() as folder:
            np.savez(stream := Path(folder, "stream.npz"), image=images, label=digits.astype(int))
            options |= {"data": "mnist", "agents": len(views), "graph": "grid", "views": views}
            outcome = bench.run(
                bench.plan(algorithm="social", stream=stream, training_rounds=training, **options)
            )
        decided = [cast(Decisions, each.posterior).decisions for each in outcome.agents.values()]
        return outcome, (np.array(decided) != digits).reshape(-1, spells, length)

    outcome, wrong = run(_FIXED, episode=_FIXED)
    fixed = wrong.mean(axis=1)
    changing = run(_CHANGING, forgetting=_FORGETTING)[1][:, 1:].mean(axis=1)
    singles = [1 - each.test["accuracy"] for each in outcome.agents.values()]
    best, errs = min(singles), fixed[:, [0, -1]].any(axis=1)
    # The first time from which every agent stays below the best single one.
    above = np.flatnonzero(changing.max(axis=0) >= best)
    recovered = int(above.max(initial=-1)) + 2
    claims = [
        Claim(
            "The error falls with time at every agent that has any",
            _SOURCE,
            f"from {_range(fixed[:, 0])} after one image to {_range(fixed[:, -1])} after {_FIXED}",
            bool(errs.any() and (fixed[errs, -1] < fixed[errs, 0]).all()),
        ),
        Claim(
            "Every agent ends below the error of the best single agent's classifier",
            _SOURCE,
            f"at most {fixed[:, -1].max():.1%}; classifiers alone have {_range(np.array(singles))}",
            bool(fixed[:, -1].max() < best),
        ),
        Claim(
            "With forgetting, every agent recovers after the digit changes",
            _SOURCE,
            f"{_range(changing[:, 0])} just after a change and {_range(changing[:, -1])} after "
            f"{_CHANGING} images"
            + (f"; all below {best:.1%} from image {recovered}" if recovered <= _CHANGING else ""),
            recovered <= _CHANGING,
        ),
    ]
    charts = [
        _chart("partial-mnist", "One digit", "images seen", fixed, best),
        _chart(
            "partial-mnist-changing", "A changing digit", "images since a change", changing, best
        ),
    ]
    method = (
        "A 3 x 3 grid of agents, each with one patch of its own ninth of the training images and "
        f"a perceptron of 128 or of 64 and 32 units, trained for {training} rounds. Ten classes. "
        f"The stream has {spells} spells of test images of one digit; for the changing state "
        f"agents forget {_FORGETTING} a step and are not told of changes."
    )
    return Findings(claims, charts, method)


def _spells(
    test: Rows, count: int, length: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Images and their digits. No spell has the digit of the one before."""
    labels = test.target
    assert isinstance(labels, Labels)
    states = np.cumsum(random.integers(1, len(labels.levels), count)) % len(labels.levels)
    drawn = [random.choice(np.flatnonzero(labels.codes == state), length) for state in states]
    images = np.asarray(test.features["image"])[np.concatenate(drawn)]
    return images, np.array(labels.levels)[np.repeat(states, length)]


def _range(errors: np.ndarray) -> str:
    return f"{errors.min():.1%} to {errors.max():.1%}"


def _chart(name: str, title: str, axis: str, errors: np.ndarray, best: float) -> Chart:
    times = list(range(1, errors.shape[1] + 1))
    series = [Series(f"agent {number + 1}", times, each) for number, each in enumerate(errors)]
    return Chart(name, title, axis, "error", [*series, level("best classifier alone", best, times)])
