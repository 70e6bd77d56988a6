"""Seeded fault schedules in the simulator: python -m benchmarks.schedules [COUNT] [masked].

A masked schedule of fixed rows has the guard on, and may also end with its reason for refusing.
"""

import sys
import time
from collections import Counter
from functools import partial

from benchmarks.commands import print_header, print_row
from tests.faults.schedules import TOLERANCES, run_schedule
from tests.faults.stream_schedules import run_stream_schedule

# With each kind's share of COUNT.
KINDS = [
    ("linear", "fixed", run_schedule, 1),
    ("linear", "streaming", partial(run_schedule, streams=True), 4),
    ("linear", "on disk", run_stream_schedule, 4),
    ("logistic", "fixed", partial(run_schedule, model="logistic"), 8),
    ("logistic", "streaming", partial(run_schedule, model="logistic", streams=True), 8),
]
_MASKED = partial(run_schedule, privacy="masked")
# These shares make COUNT in all.
MASKED_KINDS = [
    ("linear", "fixed", partial(_MASKED, min_rows=3), 2.5),
    ("linear", "streaming", partial(_MASKED, streams=True), 5),
    ("linear", "on disk", partial(run_stream_schedule, privacy="masked"), 10),
    ("logistic", "fixed", partial(_MASKED, model="logistic", min_rows=3), 5),
    ("logistic", "streaming", partial(_MASKED, model="logistic", streams=True), 10),
]


def main(count, kinds):
    print_header("Model", "Rows", "Schedules", "Ended right", "Largest error", "Faults", "CPU s")
    wrong = []
    for model, rows, run, share in kinds:
        started = time.process_time()
        verdicts = [run(seed) for seed in range(max(int(count / share), 1))]
        failed = [
            (model, rows, seed, each)
            for seed, each in enumerate(verdicts)
            if not (each.complete and each.counted_once and each.error <= TOLERANCES[model])
            and not each.refusal
        ]
        happened = sum((each.happened for each in verdicts), Counter())
        happened += Counter(refusals=sum(bool(each.refusal) for each in verdicts))
        print_row(
            *(model, rows),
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
    kinds = MASKED_KINDS if "masked" in sys.argv[2:] else KINDS
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 2000, kinds))
