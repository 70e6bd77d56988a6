"""An algorithm with a fixed number of rounds, from a user's file to each container's result."""

import pytest

from peer.study.results import load_posterior
from tests.deploy.engine.stack import by_agent, docker, eventually, running
from tests.heterogeneous import cases

pytestmark = pytest.mark.timeout(900)


def test_containers_end_where_the_simulator_does_though_one_restarts(tmp_path, init, deploy):
    tables = dict(list(cases.plants().items())[:3])
    for name, table in tables.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    options = {"target": "output", "algorithm": "multitask", "eta": 0.5, "rounds": 400}
    path = init(data=[str(tmp_path / f"{name}.csv") for name in tables], **options)
    expected = cases.simulation(tables, **options).run().agents

    with running(deploy("compose", path)) as stack:
        docker("restart", stack.container("south"))
        eventually(lambda: by_agent("baygo_rounds_total") == dict.fromkeys(tables, 400), 120)
        assert by_agent('baygo_model_quality{measure="eta"}') == dict.fromkeys(tables, 0.5)
        for name in tables:
            eventually(lambda n=name: "result.safetensors" in stack.inside(n, "ls", "/state"))
            stack.compose("cp", f"{name}:/state/result.safetensors", str(tmp_path))
            found = load_posterior(tmp_path / "result.safetensors").posterior.coefficients
            assert found == pytest.approx(expected[name].posterior.coefficients, rel=1e-3)
