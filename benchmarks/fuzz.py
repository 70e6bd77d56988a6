"""Fuzzes the decoders and every rule: python -m benchmarks.fuzz [SECONDS [TARGET...]]."""

import sys
import tempfile
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks.commands import print_header, print_row
from tests.faults.fuzzing import RULES, fuzz_decoders, fuzz_rule, fuzz_signed


def main(seconds, names):
    targets = {"decoders": fuzz_decoders, "signed": fuzz_signed}
    targets |= {rule: partial(fuzz_rule, rule) for rule in RULES}
    counts = {name: Counter() for name in names or targets}
    ends_at, places = time.monotonic() + seconds, set()
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < ends_at:
            name = min(counts, key=lambda name: counts[name]["seconds"])
            count, started = counts[name], time.process_time()
            try:
                count.update(targets[name](count["runs"], Path(folder)))
            except Exception as error:
                count["failures"] += 1
                frames = traceback.extract_tb(error.__traceback__)
                ours = [each for each in frames if "site-packages" not in each.filename][-3:]
                place = " > ".join(f"{Path(each.filename).name}:{each.lineno}" for each in ours)
                if (name, place) not in places:
                    found = f"{name}, seed {count['runs']}: {error!r:.200} at {place}"
                    print(found, file=sys.stderr)
                places.add((name, place))
            count.update(runs=1, seconds=time.process_time() - started)
    counts["all"] = sum(counts.values(), Counter())
    print_header("Target", "CPU s", "Runs", "Damaged messages", "Rejected", "Failures")
    for name, count in counts.items():
        keys = "seconds", "runs", "messages", "rejected", "failures"
        print_row(name, *(f"{count[key]:,.0f}" for key in keys))
    return bool(places)


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]) if sys.argv[1:] else 600, sys.argv[2:]))
