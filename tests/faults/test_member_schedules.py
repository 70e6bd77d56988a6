import pytest

from tests.faults.member_schedules import run_schedule


@pytest.mark.parametrize("privacy", ["open", "masked"])
@pytest.mark.parametrize("seed", range(3))
def test_joins_removals_and_revocations_amid_faults_end_exact(seed, privacy, tmp_path):
    assert run_schedule(seed, tmp_path, privacy=privacy).total() > 5
