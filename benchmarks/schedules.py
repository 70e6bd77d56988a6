"""Seeded fault schedules in the simulator: python -m benchmarks.schedules [COUNT]."""

import sys
import time
from collections import Counter

from benchmarks.commands import print_header, print_row
from tests.faults.schedules import TOLERANCES, run_schedule

# With each kind's share of COUNT.
KINDS = [("linear", False, 1), ("linear", True, 4), ("logistic", False, 8), ("logistic", True, 8)]


def main(count):
    print_header("Model", "Rows", "Schedules", "Ended right", "Largest error", "Faults", "CPU s")
    wrong = []
    for model, streams, share in KINDS:
        started = time.process_time()
        verdicts = [run_schedule(seed, model, streams) for seed in range(max(count // share, 1))]
        failed = [
            (model, streams, seed, each)
            for seed, each in enumerate(verdicts)
            if not (each.complete and each.counted_once and each.error <= TOLERANCES[model])
        ]
        happened = sum((each.happened for each in verdicts), Counter())
        print_row(
            *(model, "streaming" if streams else "fixed"),
            *(f"{len(verdicts):,}", f"{len(verdicts) - len(failed):,}"),
            f"{max(each.error for each in verdicts):.1e}",
            ", ".join(f"{n:,} {kind}" for kind, n in sorted(happened.items())),
            f"{time.process_time() - started:.0f}",
        )
        wrong += failed
    for each in wrong:
        print("Wrong:", *each)
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 2000))
