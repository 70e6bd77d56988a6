import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import peer
from tests.ports import on_free_ports
from tests.problems import design, pooled, regression_sites

SITES = regression_sites([20, 30])
FRAME = pooled(SITES)
X, Y = FRAME[["x0", "x1"]].to_numpy(), FRAME.y.to_numpy()
SOLUTION = np.linalg.lstsq(design(FRAME), Y)[0]


def test_the_examples_in_the_docs_run(command, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    monkeypatch.setitem(sys.modules, "examples", examples := ModuleType("examples"))
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "sh":
            command(*shlex.split(code)[1:])
            on_free_ports("sites/network.toml")
        else:
            exec(code, vars(examples))
    assert examples.answer.prediction.probabilities.shape == (2, 2)
    with pytest.raises(peer.BaygoError, match="needs the code of its model"):
        peer.load("neural.safetensors").predict({"dose": [1.0]})
    Path("new.csv").write_text("dose\n2\n8\n")
    done = command("predict", "neural.safetensors", "new.csv", "--model", "examples:network")
    assert str(examples.answer.prediction.probabilities[1, 1]) in done.stdout
    done = command("predict", "own", "new.csv", "--model", "examples:Waits")
    assert str(examples.own.predict(examples.waits).prediction.upper[0]) in done.stdout
    peer.load("own").save("again.safetensors")
    assert peer.load("again.safetensors").estimates == examples.own.estimates
    with pytest.raises(peer.BaygoError, match="needs the code of its model"):
        peer.load("own").predict(examples.waits)
    with pytest.raises(peer.BaygoError, match="needs a method `unpack`"):
        peer.load("own", factory=object)
    examples.neural.save("neural")
    assert "How often the interval held" in Path("own/report.html").read_text()
    assert "How often the class was yes" in Path("neural/report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "more", "agents"),
    [
        ((X, Y), {"agents": 3, "test": (X, Y)}, 3),
        ((X.tolist(), Y.tolist()), {"site": np.arange(50) % 2}, 2),
        ((FRAME[["x0", "x1"]], FRAME.y), {"test": (X, Y)}, 1),
        (({"n": (X[:9], Y[:9]), "s": (X[9:], Y[9:])},), {}, 2),
        ((SITES, "y"), {"test": FRAME}, 2),
        ((list(SITES.values()), "y"), {}, 2),
        ((FRAME.to_dict("list"), "y"), {"features": ["x0", "x1"]}, 1),
        ((FRAME.to_records(index=False), "y"), {"site": ["a", "b"] * 25}, 2),
    ],
)
async def test_frames_and_arrays_give_least_squares_inside_a_running_loop(arguments, more, agents):
    result = peer.fit(*arguments, **more)
    assert len(result.outcome.agents) == agents
    np.testing.assert_allclose([each.mean for each in result.estimates.values()], SOLUTION, 1e-6)
    np.testing.assert_allclose(result.predict(X).prediction.mean, design(FRAME) @ SOLUTION, 1e-6)
    assert "intercept" in repr(result)


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: peer.fit(X, Y[1:]), "different lengths"),
        (lambda: peer.fit(FRAME, "z"), "'z'"),
        (lambda: peer.fit(FRAME), "which column"),
        (lambda: peer.fit(FRAME, FRAME.y), "has a column 'y'"),
        (lambda: peer.fit(FRAME, "y", grahp="ring"), "did you mean graph"),
        (lambda: peer.fit(None, "y"), "not a table"),
        (lambda: peer.fit(X[:2], Y[:2], min_rows=3), "give a row away"),
        (lambda: peer.fit(X, Y).predict(X[:, :1]), "1 columns, but the model has 2"),
        (lambda: peer.fit(X, Y).predict(X, level=95), "between 0 and 1"),
        (lambda: peer.fit(X, Y).at("nobody"), "no agent nobody"),
    ],
)
def test_mistakes_are_named(attempt, cause):
    with pytest.raises(peer.BaygoError, match=cause):
        attempt()


def test_importing_the_package_imports_nothing_heavy():
    check = "import sys, peer; assert 'fit' in dir(peer) and 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
