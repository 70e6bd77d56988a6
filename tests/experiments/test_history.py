"""The one way to keep results by round, for any model and algorithm."""

import numpy as np
import pandas as pd
import pytest

from peer.errors import BaygoError
from peer.study.history import read_history
from peer.study.results import load_posterior
from tests.heterogeneous import cases

TABLES = cases.plants()


def run(**options):
    return cases.simulation(TABLES, target="output", **options).run()


def test_a_kept_round_is_what_a_run_of_that_length_ends_with(tmp_path):
    options = {"algorithm": "diffusion", "step": 0.1}
    run(rounds=9, history=tmp_path, history_every=4, history_of="east,west", **options)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["east", "west"]
    history = read_history(tmp_path, "east")
    assert list(history) == [4, 8]
    assert history[8].heard == ("north", "south", "west")
    shorter = run(rounds=8, **options).agents["east"].posterior
    np.testing.assert_array_equal(history[8].posterior.coefficients, shorter.coefficients)


def test_a_file_is_a_saved_posterior_that_says_whose_rows_it_lacks(tmp_path):
    run(history=tmp_path, graph="line", site_effects="none")
    first, *_, last = map(load_posterior, sorted((tmp_path / "north").iterdir()))
    assert first.missing and not last.missing
    pooled = pd.concat(TABLES.values())
    slope = np.linalg.lstsq(cases.matrix(pooled), pooled.output)[0][1]
    assert last.posterior.estimates()["heat"].mean == pytest.approx(slope, rel=1e-3)


def test_a_stranger_or_an_unusable_folder_is_named(tmp_path):
    with pytest.raises(BaygoError, match="nowhere, which is not a member"):
        run(history=tmp_path, history_of="nowhere")
    (tmp_path / "file").touch()
    with pytest.raises(BaygoError, match="cannot keep a history"):
        run(history=tmp_path / "file")
