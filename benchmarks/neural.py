"""BayGO beside Flower on MNIST with skewed labels: python -m benchmarks.neural [--help].

Six sites, a 784-1024-10 network, until every site has held a model that is 97% right.
The method is in docs/neural-figures.md.
"""

import argparse
import os
import signal
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import median

os.environ.setdefault("OMP_NUM_THREADS", "1")

from benchmarks.commands import print_header, print_row
from benchmarks.competitors.environments import python_of
from benchmarks.neural_meter import Race, Reading, isolate
from benchmarks.neural_systems import (
    ACCURACY,
    BEST_FLOWER,
    NODES,
    OFFLINE,
    SITES,
    Baygo,
    Flower,
    Work,
    accuracy,
    history,
    scratch,
)
from peer.data.mnist import mnist_folder

_COMPRESSED = replace(BEST_FLOWER, bits=8)
ENTRANTS = {
    "race": {"baygo": Baygo(), "flower": BEST_FLOWER, "compressed": _COMPRESSED},
    "slow": {"baygo": Baygo(), "compressed": _COMPRESSED},
}
PARTS = "race", "slow", "alone", "rounds"
_SCORING_SECONDS = 1.5  # between looks at the models, which only decide when a run is stopped
_PASSES_ALONE = 10
_IDLE_ROUNDS = 50, 250


@dataclass(frozen=True)
class Finish:
    reading: Reading
    from_ready: float
    rounds: int

    def cells(self):
        at = self.reading
        return self.from_ready, at.seconds, at.cpu_seconds, at.bytes / 1e6, self.rounds, at.peak_mib


COLUMNS = "From ready, s", "From launch, s", "CPU s", "MB", "Rounds", "Peak MiB"


def start(commands, folder):
    # A launcher that is killed cannot remove its own temporary folder.
    return Race(commands, folder, OFFLINE | {"TMPDIR": str(folder), "FLWR_HOME": str(folder)})


def race(system, work, cap):
    """Until the last site holds a model with the accuracy. None if that takes over `cap` s."""
    verdicts = {}

    def first_passing(paths):
        for path in paths:
            # A finished model takes the place of the last round's.
            if (version := (path, path.stat().st_mtime_ns)) not in verdicts:
                verdicts[version] = system.reaches(work, path)
            if verdicts[version]:
                return path
        return None

    with scratch() as folder:
        with start(system.commands(work, folder), folder) as run:
            ready = now = run.run(lambda seconds: system.is_ready(folder) or seconds > cap)
            behind = list(system.scored)
            while now and behind and now.seconds < ready.seconds + cap:
                now = run.run(lambda seconds, then=now.seconds: seconds > then + _SCORING_SECONDS)
                with run.paused():
                    # One site a look, so that no pause is as long as an agent's timeouts.
                    if first_passing(history(folder, behind[0])[-1:]):
                        behind.pop(0)
            if now and not behind:
                run.run(lambda seconds: seconds > now.seconds + _SCORING_SECONDS)
        firsts = [first_passing(history(folder, site)) for site in system.scored]
        if not all(firsts) or not all(map(os.path.exists, system.held_by_all(folder, firsts))):
            return None
        last = run.at(max(path.stat().st_mtime for path in system.held_by_all(folder, firsts)))
    # The relay doubles the traffic on loopback.
    last = replace(last, bytes=last.bytes // (1 + work.is_slow))
    return Finish(last, last.seconds - ready.seconds, max(int(path.stem) for path in firsts))


def spread(values, digits=1):
    low, middle, high = (f"{pick(values):.{digits}f}" for pick in (min, median, max))
    return middle if low == high else f"{middle} ({low}-{high})"


def compare(part, asked):
    found = defaultdict(list)
    names = [name for name in ENTRANTS[part] if name in asked.entrants]
    print(f"\n{part}: until all are at {ACCURACY:.0%}")
    print_header("Dirichlet", "Seed", "Entrant", *COLUMNS)
    for work in works(asked, is_slow=part == "slow"):
        for name in names:
            finish = race(ENTRANTS[part][name], work, asked.cap)
            cells = [f"{x:.1f}" for x in finish.cells()] if finish else [f"over {asked.cap:g}"]
            print_row(skew := work.split.partition(":")[2], work.seed, name, *cells)
            found[skew, name].append(finish)
    print(f"\n{part}: median (range) of the runs that got there")
    print_header("Dirichlet", "Entrant", "Got there", *COLUMNS)
    for key, runs in found.items():
        finished = [each.cells() for each in runs if each]
        cells = map(spread, zip(*finished, strict=True), (1, 1, 0, 1, 0, 0))
        print_row(*key, f"{len(finished)} of {len(runs)}", *cells)


def works(asked, is_slow=False):
    for seed in asked.seeds:
        for skew in asked.skews:
            yield Work(f"dirichlet:{skew}", seed, is_slow=is_slow)


def alone(asked):
    print(f"\nThe largest site alone: its best of {_PASSES_ALONE} passes")
    print_header("Split", "Seed", "Rows", "Accuracy, %", "From ready, s")
    for work in works(asked):
        sizes = [len(site.rows) for site in work.plan().sites.values()]
        with scratch() as folder:
            work.write_rows(folder)
            (folder / "job.json").write_text(Flower(decay=2).job(work, rounds=_PASSES_ALONE))
            largest = str(sizes.index(max(sizes)))
            with start(
                [[python_of("flower"), NODES / "local_work.py", folder, largest]], folder
            ) as run:
                run.run(lambda seconds: False)
            held = {path.stat().st_mtime: accuracy(work, path) for path in history(folder, 0)}
        passing = [moment - min(held) for moment, each in held.items() if each >= ACCURACY]
        cells = f"{100 * max(held.values()):.2f}", f"{min(passing):.1f}" if passing else "never"
        print_row(work.split, work.seed, f"{max(sizes):,}", *cells)


def round_seconds(system, work, **options):
    """Between the moments at which the last site ends two rounds."""

    def ends(number):
        paths = (
            folder / f"history/a{site + 1}/{number:06}.{system.suffix}" for site in range(SITES)
        )
        return list(filter(os.path.exists, paths))

    first, last = _IDLE_ROUNDS
    with scratch() as folder, start(system.commands(work, folder, **options), folder) as run:
        run.run(lambda seconds: len(ends(last)) == SITES)
        assert len(ends(first)) == len(ends(last)) == SITES
        early, late = (max(path.stat().st_mtime for path in ends(n)) for n in (first, last))
    return (late - early) / (last - first)


def compare_rounds(asked):
    print("\nA round with training off, 805 weights")
    print_header("Seed", "BayGO, ms", "Flower, ms")
    first, last = _IDLE_ROUNDS
    for seed in asked.seeds:
        work = Work("iid", seed, hidden=1)
        ours = round_seconds(Baygo(), work, rounds=last + first, local_steps=0, history_every=first)
        print_row(seed, f"{1e3 * ours:.1f}", f"{1e3 * round_seconds(Flower(passes=0), work):.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--entrants", nargs="+", choices=ENTRANTS["race"], default=ENTRANTS["race"])
    parser.add_argument("--skews", nargs="+", default=["0.3", "0.1"], help="Dirichlet's parameter")
    parser.add_argument("--seeds", nargs="+", type=int, default=[100, 101, 102])
    parser.add_argument("--cap", type=float, default=120, help="a run's most seconds from ready")
    asked = parser.parse_args()
    # What needs the internet comes before the network of our own.
    mnist_folder()
    python_of("flower")
    isolate("benchmarks.neural")
    # Unwinds, so that the systems' processes go too.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    for part in asked.parts:
        if part in ENTRANTS:
            compare(part, asked)
        else:
            {"alone": alone, "rounds": compare_rounds}[part](asked)


if __name__ == "__main__":
    main()
