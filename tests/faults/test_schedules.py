import pytest

from tests.faults.schedules import TOLERANCES, run_schedule

# Seeds that the benchmark does not use.
FIRST = 1_000_000


@pytest.mark.parametrize(
    ("model", "streams", "count"),
    [("linear", False, 200), ("linear", True, 30), ("logistic", False, 15), ("logistic", True, 15)],
)
def test_every_schedule_of_faults_ends_at_the_pooled_fit(model, streams, count):
    for seed in range(FIRST, FIRST + count):
        verdict = run_schedule(seed, model, streams)
        assert verdict.complete and verdict.counted_once, seed
        assert verdict.error <= TOLERANCES[model], seed
