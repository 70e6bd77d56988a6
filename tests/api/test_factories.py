from dataclasses import dataclass

import numpy as np
import pytest

import peer
from peer.beliefs.parcel import Parcel
from peer.models.evidence import Evidence, Fit


@dataclass
class Mean:
    value: float

    def estimates(self):
        return {"mean": peer.Estimate(self.value, 1.0)}

    def summary(self):
        return Parcel()


class Sums:
    def add(self, rows):
        self.sums = np.array([len(rows), rows.target.sum()])

    def evidence(self, others):
        return Evidence("sums", self.sums)

    def is_stale(self, fit):
        return False

    def check(self, header, values):
        pass

    def fit(self, groups):
        count, total = groups["sums"].sum(axis=0)
        return Fit(Mean(total / count), Mean(total / count))


@pytest.mark.parametrize("values", [[0, 1, 1] * 4, [0, 1, 2, 5] * 3, [0.5, -2, 7] * 4])
def test_an_own_model_gets_numbers_as_numbers_whatever_they_are(values):
    result = peer.fit({"y": values}, "y", agents=3, factory=Sums)
    assert result.estimates["mean"].mean == pytest.approx(np.mean(values))
    assert result.notes == []


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"algorithm": "baygo-paper"}, "needs the algorithm baygo"),
        ({"algorithm": "diffusion"}, "needs the algorithm baygo"),
        ({"algorithm": "social"}, "needs the algorithm baygo"),
        ({"model": "mlp"}, "no neural"),
        ({"half_life": 5}, "--half-life is for linear .*not own"),
        ({"noise": 1}, "--noise is for linear .*not own"),
        ({"factory": Sums()}, "takes a class or function"),
        ({"factory": "models:Sums"}, "takes a class or function"),
        ({"factory": dict, "model": "linear"}, "needs the method `add`"),
        ({"factory": lambda shape, outputs: None, "model": "linear"}, "a torch module needs"),
    ],
)
def test_what_would_bypass_an_own_model_is_refused(settings, cause):
    with pytest.raises(peer.BaygoError, match=cause):
        peer.fit({"y": [0.5, -2, 7] * 4}, "y", agents=3, **{"factory": Sums, **settings})


async def test_an_embedded_agent_refuses_the_same(command):
    command("init", "net", "--agents", 2, "--target", "y", "--algorithm", "alone")
    with pytest.raises(peer.BaygoError, match="needs the algorithm baygo"):
        async with peer.serve("net", "a1", {"y": [1, 2, 3]}, factory=Sums):
            pass
