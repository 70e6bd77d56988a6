"""The parts of masked totals: the ring, masks, private union and test for rare levels."""

from fractions import Fraction
from random import Random

import networkx as nx
import numpy as np
import pytest

from peer.beliefs.parcel import InvalidParcel
from peer.membership.members import MOST_MEMBERS
from peer.totals.double_double import DoubleDouble
from peer.totals.encoding import Encoding
from peer.totals.masking import rare, ring, union
from peer.totals.masking.masks import MOST_PARTNERS, MaskKey, Masks, partners


def masks_of(count, scope="study", keys=None):
    keys = keys or {f"s{number:03}": MaskKey() for number in range(count)}
    public = {name: key.public for name, key in keys.items()}
    return [Masks(key, name, public, scope) for name, key in keys.items()]


def masked_total(sites, addends, stage="0"):
    return ring.reduced(sum(each.applied(a, stage) for each, a in zip(sites, addends, strict=True)))


def exactly(numbers):
    return [Fraction(h) + Fraction(low) for h, low in zip(numbers.high, numbers.low, strict=True)]


@pytest.mark.parametrize("count", [1, 3, 40])
def test_masks_cancel_to_the_exact_sum_at_every_scale(count):
    random, sizes = np.random.default_rng(count), 10.0 ** np.arange(-55, 90, 4)
    addends = [
        DoubleDouble.of(random.normal(size=len(sizes)) * sizes) * random.random(len(sizes))
        for _ in range(count)
    ]
    total = ring.decode(masked_total(masks_of(count), [*map(ring.encode, addends)]))
    expected = map(sum, zip(*map(exactly, addends), strict=True))
    for found, right in zip(exactly(total), expected, strict=True):
        assert abs(found - right) <= abs(right) * 1e-31


def test_a_narrow_ring_takes_six_bytes_a_number_and_holds_the_sum_of_every_member():
    numbers, narrow = np.array([-8, 8, np.pi, -1e-5]), Encoding.narrow(8)
    sent = ring.packed(ring.encode(DoubleDouble.of(numbers), narrow))
    total = ring.unpacked(ring.RingArithmetic((4, 1)).add([sent] * MOST_MEMBERS))
    assert sent.nbytes == 4 * 6
    found = ring.decode(total, narrow).high / MOST_MEMBERS
    np.testing.assert_allclose(found, numbers, rtol=0, atol=8 * 2.0**-33)


def test_a_sum_too_large_for_the_ring_is_refused():
    with pytest.raises(InvalidParcel, match="rescale"):
        ring.encode(DoubleDouble.of(np.array([1e95])))


@pytest.mark.parametrize("count", [33, 34, 41])
def test_no_fewer_sites_than_the_degree_can_cut_the_graph_of_partners(count):
    sites = [f"s{number}" for number in range(count)]
    graph = nx.DiGraph({site: partners(site, sites) for site in sites})
    assert nx.reciprocity(graph) == 1
    assert nx.node_connectivity(graph.to_undirected()) == MOST_PARTNERS


def test_a_mask_depends_on_the_study_the_sites_and_the_stage():
    keys, zero = {name: MaskKey() for name in "abcd"}, np.zeros((4, ring.LIMBS), np.int64)
    three = {name: keys[name] for name in "abc"}
    cases = [("x", three, "0"), ("y", three, "0"), ("x", keys, "0"), ("x", three, "1")]
    masks = [masks_of(0, scope, among)[0].applied(zero, stage) for scope, among, stage in cases]
    assert len(np.unique(masks)) == np.size(masks)


def test_a_key_of_low_order_is_refused():
    with pytest.raises(InvalidParcel, match="unusable"):
        MaskKey().secret_with("b", bytes(32))


def test_the_union_is_recovered_or_known_not_to_fit():
    chance = Random(0)
    names = ["", " ", "é\0", "long " * 60, *(f"level {number}" for number in range(150))]
    held = [chance.sample(names, 60) for _ in range(5)]

    def found(cells):
        return union.strings_in(masked_total(masks_of(5), [union.table(s, cells) for s in held]))

    assert found(2048) == sorted({name for each in held for name in each})
    assert found(128) is None


def shuffled(sites, counts, buckets):
    totals = [np.zeros(0)]
    for step in range(rare.SUMS):
        pairs = zip((rare.sketch(own, buckets) for own in counts), sites, strict=True)
        addends = [rare.addend(step, own, totals[-1], masks, 3) for own, masks in pairs]
        totals.append(masked_total(sites, addends, str(step)))
    return totals[1:]


@pytest.mark.parametrize("holder", range(5))
def test_common_levels_are_found_and_no_total_shows_the_hash_of_a_rare_one(holder):
    sites, counts = masks_of(5), [[{"a": 1, "b": 4}, {"x": 1}] for _ in range(5)]
    without = shuffled(sites, counts, 1024)[-1]
    counts[holder][1]["secret"] = 2
    totals = shuffled(sites, counts, 1024)
    asked = [(0, "a"), (0, "b"), (1, "x"), (1, "secret"), (1, "a")]
    assert [rare.is_common(totals[-1], 1024, *each) for each in asked] == [1, 1, 1, 0, 0]
    np.testing.assert_array_equal(totals[-1], without)
    # Of the first two totals no member can take the noise out, but the judge that of the second.
    assert all((total > 100).all() for total in totals[:2])
    seen = ring.reduced(totals[1] - sites[0].noise("s000", "shuffle 1024", totals[1].shape)).ravel()
    plain = sum(rare.sketch(own, 1024) for own in counts).ravel()
    assert sorted(seen) == sorted(plain)
    assert np.count_nonzero(seen * plain) < 6  # of 16, were they not shuffled
