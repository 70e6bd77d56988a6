import bz2

import numpy as np
import pytest

from peer.errors import BaygoError
from peer.experiments import registry
from peer.experiments.bench import Bench
from peer.experiments.paper import bodyfat


def test_the_claims_on_a_table_like_the_real_one(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    girth = np.append(random.uniform(72, 118, 250), 148)
    table = np.column_stack([0.63 * girth - 39 + random.normal(0, 4.9, 251), girth])
    np.savetxt(tmp_path / "bodyfat.csv", table, "%.1f", ",", header="bodyfat,abdomen", comments="")
    monkeypatch.setenv("BAYGO_DATA_DIR", str(tmp_path))

    findings = registry.reproduce("bodyfat", Bench("tiny"))

    def holds(start):
        (claim,) = (each for each in findings.claims if each.claim.startswith(start))
        return claim.holds

    assert findings.method.startswith("250 men")
    assert holds("BayGO needs fewer rounds than NegM")
    assert holds("Our default gives every agent")
    # Equal weights on a complete graph give every agent the same sum.
    assert not holds("Under FulCon")
    # The same rows are counted in every round.
    assert not holds("BayGO's interval")
    assert [len(series.y) for series in findings.charts[0].series] == [15] * 5


def test_the_real_table_has_the_published_line(data_dir):
    slope, intercept = np.polyfit(*bodyfat.read_table(), 1)
    assert (slope, intercept) == pytest.approx((0.6313, -39.28), abs=5e-3)


def test_without_the_file_the_table_comes_from_faraway(tmp_path, monkeypatch):
    (folder := tmp_path / "faraway/datasets/fat").mkdir(parents=True)
    (tmp_path / "faraway/__init__.py").touch()
    (folder / "fat.csv.bz2").write_bytes(bz2.compress(b'"brozek","siri","abdom"\n1,2,80\n3,4,90\n'))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("BAYGO_DATA_DIR", raising=False)
    assert np.array(bodyfat.read_table()).tolist() == [[80, 90], [2, 4]]


def test_without_either_the_message_names_both(monkeypatch):
    monkeypatch.delenv("BAYGO_DATA_DIR", raising=False)
    monkeypatch.setattr(bodyfat, "find_spec", lambda name: None)
    with pytest.raises(BaygoError, match=r"BAYGO_DATA_DIR.*baygo\[bodyfat\]"):
        registry.reproduce("bodyfat", Bench("tiny"))
