import numpy as np
import pytest

from peer.data.mnist import SHA256
from peer.experiments import registry
from peer.experiments.bench import Bench
from peer.experiments.paper import digits

pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def made_up_mnist(tmp_path, monkeypatch):
    """Images of 4 x 4 in which the pixel with the digit's number is bright."""
    (folder := tmp_path / "mnist").mkdir()
    random = np.random.default_rng(0)
    labels = random.integers(10, size=1000)
    images = (200 * np.eye(16)[labels] + random.integers(50, size=(1000, 16))).reshape(-1, 4, 4)
    for name in SHA256:
        array = images if "images" in name else labels
        header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
        (folder / name.removesuffix(".gz")).write_bytes(header + array.astype("u1").tobytes())
    monkeypatch.chdir(tmp_path)


def test_it_gives_every_claim_and_figure():
    findings = registry.reproduce("mnist", Bench("tiny"))
    assert (len(findings.claims), len(findings.charts)) == (9, 4)
    alike = [claim for claim in findings.claims if "Under FulCon" in claim.claim]
    assert [claim.holds for claim in alike] == [False]


def test_baygo_learns_from_one_posterior_an_agent_a_round(monkeypatch):
    # So few images need a larger share and smaller minibatches to give enough steps.
    monkeypatch.setattr(digits, "SHARE", 0.5)
    monkeypatch.setattr(digits, "MINIBATCH", 64)
    ours, full = (digits.run(Bench(), name, 256, 4) for name in ("BayGO", "FulCon"))
    assert (ours.payloads, full.payloads) == (6, 30)
    assert 2 * ours.bytes < full.bytes
    assert ours.accuracy[-1].min() > 0.9
    assert (ours.confidence[-1] > ours.confidence[0]).all()
