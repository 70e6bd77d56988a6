from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from peer.algorithms.neural.quantised import dequantise, pack_sketch, quantise, unpack_sketch
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.beliefs.tempered import Blocks, Tempered
from peer.wire.parcels import decode_parcel, encode_parcel

STEP = 0.5


def belief_of(shapes, spread=1.0, floor=3e3, fisher_scale=1e7, seed=0):
    """Its means lie about `spread` posterior sd from the initial weights."""
    random, blocks = np.random.default_rng(seed), Blocks.of(shapes)
    fisher = np.exp(random.uniform(-12, -6, blocks.factors)).astype(np.float32)
    belief = replace(
        Tempered.prior(blocks, floor, np.ones(2)), fisher_scale=fisher_scale, fisher=fisher
    )
    return replace(
        belief, displacement=np.float32(spread * sd(belief) * random.normal(size=blocks.size))
    )


def sd(belief):
    return belief.expanded(np.float32(0)).precision ** -0.5


def sent(belief, seed=0):
    body = encode_parcel(quantise(belief, STEP, np.random.default_rng(seed)))
    return dequantise(decode_parcel(body, 1 << 30), belief)


@given(
    st.sampled_from([[()], [(7,), (3, 5)], [(40, 3, 3, 3), (1,)], [(130, 300)], [(2, 33_000)]]),
    st.sampled_from([0, 1, 100]),
    st.sampled_from([(1e-6, 0.0), (3e3, 1e7), (1e12, 1e15)]),
)
def test_means_arrive_within_a_step_and_variances_within_a_tenth(shapes, spread, precision):
    belief = belief_of(shapes, spread, *precision)
    found = sent(belief)
    np.testing.assert_allclose(sd(found), sd(belief), rtol=0.05)
    assert (np.abs(found.displacement - belief.displacement) <= 1.06 * STEP * sd(belief)).all()
    assert np.array_equal(found.statistics, belief.statistics)


def test_rounding_has_no_bias():
    belief, repeats = belief_of([(10, 10)], spread=0.2), 500
    average = np.mean([sent(belief, seed).displacement for seed in range(repeats)], axis=0)
    # A draw's sd is at most half a step; rounding to the nearest would leave errors of 0.2 sd.
    assert (np.abs(average - belief.displacement) < 4 * STEP / 2 / repeats**0.5 * sd(belief)).all()


def test_agreeing_agents_do_not_drift_in_a_thousand_exchanges():
    pair = [start := belief_of([(6, 9)], spread=3)] * 2
    for exchange in range(1000):
        own, other = exchange % 2, 1 - exchange % 2
        pair[own] = pair[own].pooled(sent(pair[other], exchange), 0.5)
    assert (np.abs(pair[0].displacement - start.displacement) < 1.1 * STEP * sd(start)).all()
    np.testing.assert_allclose(sd(pair[0]), sd(start), rtol=0.05)


def test_a_weight_costs_little_more_than_its_entropy():
    belief = belief_of([(500, 400)])
    bits = 8 * len(encode_parcel(quantise(belief, STEP, np.random.default_rng(0)))) / 200_000
    assert bits < np.log2(np.sqrt(2 * np.pi * np.e) / STEP) + 0.35


def with_matrix(matrix):
    """A wide layer and its bias, whose precision is a row factor times a column factor."""
    belief = belief_of([matrix.shape, matrix.shape[:1]], floor=1e-3)
    belief.displacement[: matrix.size] = matrix.ravel() * sd(belief)[: matrix.size]
    return belief


def of_rank(rank, spread):
    random = np.random.default_rng(rank)
    return spread * random.normal(size=(600, rank)) @ random.normal(size=(rank, 520)) / rank**0.5


@pytest.mark.parametrize(
    ("rank", "spread", "factored"),
    [(1, 0, True), (1, 100, True), (20, 1, True), (20, 1e-4, True), (200, 1, False)],
)
def test_a_wide_matrix_goes_as_factors_only_if_they_are_closer_than_rounding(
    rank, spread, factored
):
    belief = with_matrix(of_rank(rank, spread))
    size = len(encode_parcel(quantise(belief, STEP, np.random.default_rng(0))))
    assert (8 * size / belief.blocks.size < 0.6) == factored
    errors = (sent(belief).displacement - belief.displacement) / sd(belief)
    assert errors[:-600].std() <= max(min(STEP / 2, spread / 3), spread / 50)
    assert np.abs(errors[-600:]).max() <= 1.06 * STEP


@pytest.mark.parametrize(
    "damage",
    [
        {"0.scales": np.full(1, 1e20, np.float32)},
        {"0.scales": np.full(1, np.nan, np.float32)},
        {"0.left": np.zeros((1, 599), np.int8)},
        {
            "0.scales": np.ones(99, np.float32),
            "0.left": np.zeros((99, 600), np.int8),
            "0.right": np.zeros((99, 520), np.int8),
        },
    ],
)
def test_damaged_factors_are_refused(damage):
    parcel = quantise(belief := with_matrix(of_rank(1, 0.5)), STEP, np.random.default_rng(0))
    assert parcel.arrays["0.scales"].shape == (1,)
    with pytest.raises(InvalidParcel):
        dequantise(parcel | Parcel(arrays=damage), belief)


def test_a_sketch_is_small_and_keeps_the_kl():
    own, other = (belief_of([(500, 400)], seed=seed) for seed in (0, 1))
    packed = pack_sketch(other.sketch(0, 0), other.floor)
    assert len(encode_parcel(packed)) < 2500
    exact = own.expanded(np.float32(0)).kl(other.expanded(np.float32(0)))
    estimate = own.sketch(0, 0).kl(unpack_sketch(packed, own)) * 200_000 / 1024
    assert estimate == pytest.approx(exact, rel=0.2)


@pytest.mark.parametrize(
    "damage",
    [
        Parcel({"gain": -1.0}),
        Parcel({"gain": 1e300}),
        Parcel({"step": 0.0}),
        Parcel(arrays={"codes": np.zeros(7, np.uint8)}),
        Parcel(arrays={"codes": np.full(6, 255, np.uint8)}),
        Parcel(arrays={"codes": np.full(6, 255, np.uint8), "far": np.full(12, 1e20, np.float32)}),
        Parcel(arrays={"log_fisher": np.full(7, 30_000, np.int16)}),
        Parcel(arrays={"statistics": np.array([1, np.nan])}),
    ],
)
def test_a_damaged_payload_is_refused(damage):
    belief = belief_of([(3, 4)])
    with pytest.raises(InvalidParcel):
        dequantise(quantise(belief, STEP, np.random.default_rng(0)) | damage, belief)
