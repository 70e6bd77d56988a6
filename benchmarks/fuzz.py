"""Fuzzes the decoders and every rule: python -m benchmarks.fuzz [CPU_SECONDS [TARGET...]]."""

import sys
import tempfile
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

from tests.faults.fuzzing import RULES, fuzz_decoders, fuzz_rule


def main(seconds, names):
    targets = {"decoders": fuzz_decoders} | {rule: partial(fuzz_rule, rule) for rule in RULES}
    names = names or list(targets)
    shares = {name: 4 if name == "decoders" else 1 for name in names}
    failures = {}
    print("| Target | Runs | Damaged messages | Rejected | Failures |")
    print("| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            counts, ends_at = Counter(), None
            while ends_at is None or time.process_time() < ends_at:
                try:
                    counts += targets[name](counts["runs"], Path(folder))
                except Exception as error:
                    counts["failures"] += 1
                    frames = traceback.extract_tb(error.__traceback__)
                    ours = [each for each in frames if "site-packages" not in each.filename][-2:]
                    place = " > ".join(f"{Path(f.filename).name}:{f.lineno}" for f in ours)
                    found = f"{name}, seed {counts['runs']}: {error!r:.200} at {place}"
                    failures.setdefault((name, place), found)
                counts["runs"] += 1
                # The first run pays for imports.
                share = seconds * shares[name] / sum(shares.values())
                ends_at = ends_at or time.process_time() + share
            numbers = (f"{counts[key]:,}" for key in ("runs", "messages", "rejected", "failures"))
            print(f"| {name} | {' | '.join(numbers)} |", flush=True)
    for found in failures.values():
        print("Failure:", found)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]) if sys.argv[1:] else 600, sys.argv[2:]))
