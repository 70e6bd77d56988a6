"""Rows like those that never had the outcome are predicted near 0, and the cause is named."""

import numpy as np
import pandas as pd
import pytest

import peer
from tests.regressions import assert_matches, reference, table, unwidened

NEW = pd.DataFrame({"u": 0.0, "v": 1.0, "kind": "a", "flag": [0.0, 1.0]})


def flagged(model, rows=600, count=12):
    frame = table(model, rows, seed=1, strength=0.3).assign(flag=0.0)
    frame.loc[: count - 1, ["flag", "y"]] = 1.0, 0 if model == "poisson" else "c0"
    return frame


def fitted(frame):
    model = "poisson" if frame.y.dtype.kind == "i" else "logistic"
    result = peer.fit(frame, "y", model=model, agents=3, min_rows=1)
    assert result.complete
    return result


def named(result):
    return [note.split()[0] for note in result.notes if "separates" in note]


def risk(result, rows):
    found = result.predict(rows).prediction
    return found.mean if hasattr(found, "mean") else 1 - unwidened(found)[:, 0]


@pytest.mark.parametrize(("rows", "count"), [(600, 12), (5000, 1)])
@pytest.mark.parametrize("model", ["binary", "multinomial", "poisson"])
def test_a_rare_flag_without_events(model, rows, count):
    frame = flagged(model, rows, count)
    result, rest = fitted(frame), frame[count:].drop(columns="flag")
    assert named(result) == ["flag"]
    assert risk(result, NEW)[1] < 1e-3
    assert risk(result, NEW)[0] == pytest.approx(risk(fitted(rest), NEW)[0], rel=0.01)
    others = {name: each for name, each in result.estimates.items() if "flag" not in name}
    assert_matches(others, reference(rest))


@pytest.mark.parametrize(("zero", "one"), [(16.0**-65, 1), (1e-17, 1), (1, 2), (0, 1e-6), (1e6, 0)])
def test_the_coding_of_the_flag_and_a_second_separation_change_nothing(zero, one):
    frame = flagged("binary")
    frame.loc[frame.kind == "c", "y"] = "c0"
    plain = risk(fitted(frame), NEW)
    frame, new = (each.assign(flag=np.where(each.flag, one, zero)) for each in (frame, NEW))
    result = fitted(frame)
    assert named(result) == ["kind=c", "flag"]
    assert risk(result, new) == pytest.approx(plain, abs=1e-3) and plain[1] < 1e-3 < plain[0]


def test_a_separated_reference_level_names_its_column():
    frame = table("binary", 300, seed=2, strength=0.3)
    frame.loc[frame.kind == "a", "y"] = "c0"
    result = fitted(frame)
    assert named(result) == ["kind"] and risk(result, NEW)[0] < 1e-3


def test_one_event_among_the_flagged_rows_is_no_separation():
    frame = flagged("binary")
    frame.loc[0, "y"] = "c1"
    result = fitted(frame)
    assert not named(result)
    assert_matches(result.estimates, reference(frame))
