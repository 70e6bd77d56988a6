import numpy as np
import pytest

from peer.beliefs.parcel import Parcel
from peer.membership.members import Roster
from peer.totals.flood import Flood
from peer.totals.format_1 import flooded_records
from peer.totals.moments import pooled_moments


def flood_of(me, size=0):
    return Flood(Roster(me, (), ("a", "b", "c")), size)


def test_records_cross_a_line_and_then_only_digests_are_sent():
    line = [flood_of(me, 2) for me in "abc"]
    for number, flood in enumerate(line):
        flood.write(np.array([10, number + 0.5]))
    for missing in [("c",), (), (), ()]:
        sent = [flood.pack() for flood in line]
        for flood, neighbours in zip(line, [[1], [0, 2], [1]], strict=True):
            flood.merge([flood.read(sent[at]) for at in neighbours])
        assert line[0].missing == missing
    for flood in line:
        assert flood.total().tolist() == [30, 4.5] and flood.quiet and not flood.pack().arrays


@pytest.mark.parametrize(("reached", "missing"), [(["a", "c"], ("b",)), (3, ()), (2, ("b", "c"))])
def test_format_1_keeps_who_was_heard_from(reached, missing):
    flood, checkpoint = flood_of("a"), flooded_records(Parcel({"rule.reached": reached}))
    flood.merge([flood.read(checkpoint.part("rule.sites"))])
    assert flood.missing == missing


def test_pooled_moments_are_those_of_all_the_rows():
    """Of an ordinary column, a timestamp and a constant. The last site has no rows."""
    rows = np.random.default_rng(0).normal([0, 1.7e9, 0.1], [1, 50, 0], (60, 3))
    sites = np.split(rows, [1, 20])
    means = np.array([*(site[0] + (site - site[0]).mean(0) for site in sites), np.zeros(3)])
    variances = np.array([*((site - site[0]).var(0) for site in sites), np.zeros(3)])
    mean, variance = pooled_moments(np.array([1.0, 19, 40, 0]), means, variances)
    np.testing.assert_allclose(mean, rows.mean(0), rtol=1e-13)
    np.testing.assert_allclose(variance, (rows - rows[0]).var(0), rtol=1e-8)
