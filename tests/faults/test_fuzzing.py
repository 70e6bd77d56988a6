from collections import Counter

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from peer.beliefs.gaussian import Gaussian
from peer.beliefs.parcel import InvalidParcel, Parcel
from peer.wire.frames import FrameReader, InvalidFrame
from peer.wire.parcels import decode_parcel, encode_parcel
from tests.faults.fuzzing import (
    DAMAGED_KINDS,
    RULES,
    fuzz_decoders,
    fuzz_rule,
    fuzz_signed,
    unchecked,
)
from tests.faults.masked_fuzzing import fuzz_masked

facts = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**64), 2**64) | st.text() | st.floats(-1e308, 1e308),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
tensors = arrays.arrays(
    st.sampled_from("?bBhiqQfd").map(np.dtype),
    arrays.array_shapes(min_dims=0, min_side=0),
    elements={"allow_nan": False, "allow_infinity": False},
)


@given(
    st.dictionaries(st.text(), facts, max_size=3), st.dictionaries(st.text(), tensors, max_size=3)
)
def test_a_parcel_comes_back_with_its_types_and_shapes(facts, tensors):
    found = decode_parcel(encode_parcel(Parcel(facts, tensors)), 1 << 20)
    assert found.facts == facts and found.arrays.keys() == tensors.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(found.arrays[name], tensor, strict=True)


@given(st.lists(st.binary(max_size=40), max_size=5))
def test_arbitrary_bytes_are_a_frame_or_are_refused(frames):
    reader = FrameReader(lambda channel: 100)
    for frame in frames:
        try:
            _, message = reader.feed(frame)
        except InvalidFrame:
            continue
        assert len(getattr(message, "body", b"")) <= 100


@pytest.mark.parametrize("fact", [np.nan, [[-np.inf]], 10**400, {"\ud800": 1}])
def test_facts_that_would_break_their_reader_later_are_refused_at_once(fact):
    with pytest.raises(InvalidParcel):
        decode_parcel(unchecked(Parcel({"fact": fact})), 1 << 20)


def test_the_decoders_survive_damage(tmp_path):
    assert sum(fuzz_decoders(seed, tmp_path)["rejected"] for seed in range(100)) > 5000


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_survives_a_neighbour_that_sends_damaged_messages(rule, tmp_path):
    if "hidden" in RULES[rule][1]:
        pytest.importorskip("torch")
    runs = (fuzz_rule(rule, seed, tmp_path, kinds) for seed, kinds in enumerate(DAMAGED_KINDS))
    assert sum(each["rejected"] for each in runs) > 0


@pytest.mark.parametrize("model", ["linear", "logistic"])
def test_every_masked_stage_survives_a_damaged_state_under_the_right_key(model):
    counts = sum((fuzz_masked(model, seed) for seed in range(60)), Counter())
    assert 10 < counts["accepted"] < counts["messages"] / 2


def test_quantised_weights_come_back_and_are_smaller_than_zstd_alone_makes_them():
    codes = np.random.default_rng(0).integers(-2, 2, 200_000, dtype=np.int8)
    body = encode_parcel(Parcel(arrays={"codes": codes}))
    assert len(body) < 0.95 * len(zstandard.compress(codes.tobytes()))
    np.testing.assert_array_equal(decode_parcel(body, 1 << 20).arrays["codes"], codes)


@pytest.mark.parametrize(
    ("rule", "seed"),
    [("logistic", 35), ("logistic", 71), ("poisson", 19), ("poisson", 56), ("poisson", 82)],
)
def test_a_finite_record_with_an_impossible_curvature_stops_nobody(rule, seed, tmp_path):
    assert fuzz_rule(rule, seed, tmp_path)["rejected"] > 0


@pytest.mark.parametrize(("rule", "seed"), [("linear", 44), ("uniform", 2230)])
def test_a_belief_that_is_singular_or_overflows_in_use_stops_nobody(rule, seed, tmp_path):
    assert fuzz_rule(rule, seed, tmp_path)["messages"] > 0


def test_a_belief_with_no_variance_in_some_direction_is_infinitely_far():
    flat = Gaussian(np.zeros(2), np.diag([1.0, 0.0]))
    assert Gaussian(np.zeros(2), np.eye(2)).kl(flat) == np.inf


def test_finite_weights_that_overflow_the_papers_update_are_left_out(tmp_path):
    pytest.importorskip("torch")
    assert fuzz_rule("neural baygo-paper", 26, tmp_path)["messages"] > 0


def test_a_site_whose_record_counts_rows_that_it_lacks_takes_no_steps(tmp_path):
    pytest.importorskip("torch")
    assert fuzz_rule("neural", 662, tmp_path)["messages"] > 0


def test_agreed_levels_that_lack_one_of_a_sites_own_are_rejected(tmp_path):
    # Keys differ between runs, and about every third run drops the level.
    assert all(fuzz_rule("masked", 300, tmp_path)["messages"] for _ in range(12))


def test_damaged_documents_and_signed_records_are_never_taken(tmp_path):
    counts = sum((fuzz_signed(seed, tmp_path) for seed in range(12)), Counter())
    assert counts["rejected"] > counts["messages"] / 2
