import pytest

from tests.faults.neural_schedules import run_neural_schedule
from tests.networks import same_model


@pytest.mark.parametrize(("seed", "privacy"), [(0, "open"), (1, "open"), (2, "masked")])
def test_faults_in_the_stages_end_with_one_good_model_at_every_site(seed, privacy):
    outcome, happened = run_neural_schedule(seed, privacy=privacy)
    agents = outcome.agents.values()
    assert outcome.complete and any(phase == "stages" for _, phase in happened)
    assert same_model(each.posterior for each in agents)
    assert all(each.posterior.last_layer and each.test["accuracy"] > 0.97 for each in agents)
