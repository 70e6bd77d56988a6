"""Records of format 1, written here from its layout, in cases that the stored samples lack."""

import json

import numpy as np
import pytest

from peer.beliefs.parcel import Parcel
from peer.models.design import Layout
from peer.models.evidence import OpenTotals
from peer.models.linear import Linear
from peer.runtime.migration import upgraded


def upgraded_values(header, records):
    table = np.array([[1, 0, record.nbytes] for record in records])
    owner = {"model": "linear", "algorithm": "baygo"}
    facts = {"owner": owner, "rule.headers": [header], "rule.origins": ["a", "b"]}
    checkpoint = Parcel(facts, {"rule.table": table, "rule.values": np.concatenate(records)})
    migrated = upgraded(1, checkpoint)
    assert migrated.facts["owner"]["model"] == ("linear" if header[0] == "[" else "own")
    return migrated.arrays["rule.values"].reshape(len(records), -1)


def test_a_collinear_column_stays_collinear_and_a_timestamp_exact():
    random = np.random.default_rng(0)
    x, z, noise = random.normal(size=(3, 80))
    time = random.integers(0, 1000, 80)
    rows = np.column_stack([x, z, x + z / 3, 1.7e9 + time, x + time / 100 + noise])
    records = []
    for site in np.split(rows, [30]):
        scatter = np.cov(site.T) * (len(site) - 1)
        records.append(np.concatenate([[len(site)] * 2, site.mean(0), scatter[np.triu_indices(5)]]))
    features = [[name, None] for name in ("x", "z", "sum", "time")]
    header, model = json.dumps(features), OpenTotals(Linear(Layout.from_json(features)))

    model.check(header, values := upgraded_values(header, records))
    fit = model.fit({header: values})
    expected = np.linalg.lstsq(np.column_stack([x**0, x, z, time]), rows[:, -1])[0]
    found = [each.mean for each in fit.posterior.estimates().values()]
    assert fit.notes[0].startswith("sum is collinear")
    assert found[1:] == pytest.approx(expected[1:], rel=1e-6)


def test_the_records_of_a_users_own_model_are_left_as_they_are():
    records = np.array([[3.0, 0.7], [5.0, 1.1]])
    np.testing.assert_array_equal(upgraded_values("count, total", records), records)
