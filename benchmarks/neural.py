"""BayGO beside Flower and p2pfl on MNIST: python -m benchmarks.neural [--help].

Six sites, a 784-1024-10 network. Every system keeps the models that its sites hold, and these are
scored after the run. Bytes are the loopback interface's, so they include TCP and BayGO's TLS.
"""

import argparse
import os
import signal
import sys
from dataclasses import dataclass
from statistics import median

os.environ.setdefault("OMP_NUM_THREADS", "1")

from benchmarks.commands import print_header, print_row
from benchmarks.competitors.environments import python_of
from benchmarks.neural_meter import Reading, isolate
from benchmarks.neural_systems import ACCURACY, Baygo, Competitor, Work, history, scratch
from peer.data.mnist import mnist_folder

PARTS = ("paper", "dirichlet", "rounds")
SPLITS = {"paper": "paper", "dirichlet": "dirichlet:0.3"}
# For each split, the best rate and passes a round of the search in docs/neural-figures.md.
BEST = {"paper": (0.002, 1.0), "dirichlet": (0.002, 1.0)}
# Rounds that are enough as a rule. A run that falls short is made again with twice as many.
ROUNDS = {"paper": (3, 2), "dirichlet": (20, 14)}
_MOST_ROUNDS = 64
_IDLE_ROUNDS = 20, 170


@dataclass(frozen=True)
class Finish:
    reading: Reading
    start_seconds: float  # until every site has its first model
    rounds: int
    peak_mib: float


def race(system, work, rounds):
    """Until the last site holds a model with the accuracy. None if the run times out."""
    while rounds <= _MOST_ROUNDS:
        with scratch() as folder:
            trace, held = system.run(work, folder, rounds), history(folder)
            firsts = [next((p for p in paths if system.passes(work, p)), None) for paths in held]
            if all(firsts):
                start = max(paths[0].stat().st_mtime for paths in held) - trace.started
                reading = trace.at(max(path.stat().st_mtime for path in firsts))
                return Finish(reading, start, max(int(p.stem) for p in firsts), trace.peak_mib)
            if min(map(len, held)) < rounds + isinstance(system, Competitor):
                return None
        rounds *= 2
    raise SystemExit(f"{system.name} did not reach {ACCURACY:.0%} in {_MOST_ROUNDS} rounds")


def race_scoring_itself(work):
    """`--until-accuracy`, whose agents score the test set inside the timed part."""
    with scratch() as folder:
        trace, result = Baygo().finish(work, folder, until_accuracy=ACCURACY)
    reading = trace.at(trace.started + result["seconds"])
    rounds = max(agent["rounds"] for agent in result["agents"])
    return Finish(reading, float("nan"), rounds, trace.peak_mib)


def spread(values, digits=1):
    low, middle, high = (f"{pick(values):.{digits}f}" for pick in (min, median, max))
    return middle if low == high else f"{middle} ({low}-{high})"


def compare(part, seeds, rate, passes, names):
    ours, theirs = ROUNDS[part]
    rate, passes = rate or BEST[part][0], passes or BEST[part][1]
    entrants = {
        "BayGO": lambda work: race(Baygo(), work, ours),
        "BayGO, scoring as it goes": race_scoring_itself,
        "Flower": lambda work: race(Competitor("Flower", rate, passes), work, theirs),
        "Flower, with torch.optim": lambda work: race(
            Competitor("Flower", rate, passes, bare=False), work, theirs
        ),
        # Slower, but one round is then enough, so it sends the least.
        "Flower, three passes a round": lambda work: race(Competitor("Flower", rate, 3), work, 1),
        "p2pfl": lambda work: race(Competitor("p2pfl", rate, passes), work, theirs),
    }
    # p2pfl runs the same FedAvg as Flower, more slowly, so one split is enough to place it.
    chosen = [name for name in entrants if name.split(",")[0].lower() in names]
    chosen = [name for name in chosen if part == "paper" or name in ("BayGO", "Flower")]
    found = {name: [] for name in chosen}
    for seed in range(seeds):
        for name in chosen:
            found[name].append(entrants[name](Work(SPLITS[part], seed)))
            print(f"{part}, seed {seed}, {name}: {found[name][-1]}", file=sys.stderr)
    print(f"\n{SPLITS[part]}, launch until all at {ACCURACY:.0%}: median (range) of {seeds} seeds")
    print_header("System", "Seconds", "To first model", "CPU seconds", "MB", "Rounds", "Peak MiB")
    for system, runs in found.items():
        finishes = [each for each in runs if each]
        stalled = len(runs) - len(finishes)
        name = f"{system} ({stalled} of {len(runs)} runs timed out)" if stalled else system
        if not finishes:
            print_row(name, *[""] * 6)
            continue
        starts = [each.start_seconds for each in finishes]
        cells = [
            spread([each.reading.seconds for each in finishes]),
            spread(starts) if not name.startswith("BayGO") else "",
            spread([each.reading.cpu_seconds for each in finishes]),
            spread([each.reading.bytes / 1e6 for each in finishes]),
            spread([each.rounds for each in finishes], 0),
            spread([each.peak_mib for each in finishes], 0),
        ]
        print_row(name, *cells)


def baygo_round_seconds(work):
    """From trained weights, so that payloads are of their real size; start-up cancels out."""
    with scratch() as folder:
        options, seconds, rounds = {"out": folder / "out"}, [], 2
        Baygo().finish(work, folder, rounds=rounds, **options)
        for more in _IDLE_ROUNDS:
            rounds += more
            _, result = Baygo().finish(work, folder, rounds=rounds, local_steps=0, **options)
            # The quickest agent's rounds would flatter: all must have run them.
            assert all(agent["rounds"] == rounds for agent in result["agents"]), result
            seconds.append(result["seconds"])
    return (seconds[1] - seconds[0]) / (_IDLE_ROUNDS[1] - _IDLE_ROUNDS[0])


def flower_round_seconds(work):
    first, last = _IDLE_ROUNDS
    with scratch() as folder:
        Competitor("Flower", 0.001, 0).run(work, folder, last)
        held = history(folder)[0]
        return (held[last].stat().st_mtime - held[first].stat().st_mtime) / (last - first)


def compare_rounds(seeds):
    print(f"\nA round with training off: median (range) of {seeds} seeds")
    print_header("Weights", "BayGO, ms", "Flower, ms")
    for hidden in (1, 1024):
        works = [Work("iid", seed, hidden) for seed in range(seeds)]
        cells = [
            spread([1e3 * seconds(work) for work in works])
            for seconds in (baygo_round_seconds, flower_round_seconds)
        ]
        print_row(f"{795 * hidden + 10:,}", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    systems = ("baygo", "flower", "p2pfl")
    parser.add_argument("--systems", nargs="+", choices=systems, default=systems)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rate", type=float, help="the competitors' step size")
    parser.add_argument("--passes", type=float, help="their passes over the rows a round")
    asked = parser.parse_args()
    # What needs the internet comes before the network of our own.
    mnist_folder()
    for name in set(asked.systems) - {"baygo"}:
        python_of(name)
    isolate("benchmarks.neural")
    # Unwinds, so that the systems' processes go too.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    for part in asked.parts:
        if part == "rounds":
            compare_rounds(asked.seeds)
        else:
            compare(part, asked.seeds, asked.rate, asked.passes, asked.systems)


if __name__ == "__main__":
    main()
