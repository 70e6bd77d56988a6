import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peer.errors import BaygoError
from peer.graph.laplacian import adjacency, laplacian, smooth_tasks
from peer.graph.nearest import nearest_graph, on_sphere
from peer.graph.subspace import design_blocks
from peer.graph.topologies import named_graph
from peer.graph.weights import metropolis

NAMES = [f"a{number}" for number in range(8)]


@settings(max_examples=30)
@given(st.integers(0, 1000), st.sets(st.sampled_from(NAMES), max_size=4))
def test_metropolis_weights_are_doubly_stochastic_whoever_is_lost(seed, lost):
    graph = named_graph("geometric", NAMES, seed)
    live = {name: set(others) - lost for name, others in graph.items() if name not in lost}
    rows = {n: metropolis(len(live[n]), {m: len(live[m]) for m in live[n]}) for n in live}
    for name, row in rows.items():
        assert sum(row.values()) < 1
        assert all(weight == rows[other][name] > 0 for other, weight in row.items())


@pytest.mark.parametrize(
    ("graph", "width", "vectors"),
    [("line", 1, 1), ("regular:4", 1, 2), ("regular:6", 1, 3), ("ring", 3, 4), ("complete", 2, 16)],
)
def test_the_powers_of_the_blocks_converge_to_the_projector(graph, width, vectors):
    graph = named_graph(graph, NAMES)
    basis = np.random.default_rng(0).normal(size=(8, width, vectors))
    blocks, flat = design_blocks(graph, basis), basis.reshape(8 * width, -1)
    matrix, projector = blocks.matrix.reshape(8 * width, -1), flat @ np.linalg.pinv(flat)
    assert np.linalg.matrix_power(matrix, 100_000) == pytest.approx(projector, abs=1e-6)
    assert np.linalg.norm(matrix - projector, 2) == pytest.approx(blocks.rate, abs=1e-9)
    strangers = ~adjacency(graph) & ~np.eye(8, dtype=bool)
    assert not blocks.matrix.any(axis=(1, 3))[strangers].any()


def test_a_subspace_that_no_neighbourhood_can_check_is_refused():
    # Only the two ends of the line must be equal.
    basis = np.eye(8)[:, :7]
    basis[7, 0] = 1
    with pytest.raises(BaygoError, match="no combination matrix exists"):
        design_blocks(named_graph("line", NAMES), basis[:, None])
    assert design_blocks(named_graph("ring", NAMES), basis[:, None]).rate < 1e-9


def test_smooth_tasks_have_the_fields_covariance():
    graph = named_graph("grid", NAMES)
    tasks = smooth_tasks(graph, 50_000, 4.0, np.random.default_rng(0))
    assert np.cov(tasks) == pytest.approx(np.linalg.pinv(4 * laplacian(graph)), abs=0.004)


def test_nearest_neighbours_reach_over_the_date_line_and_between_clusters():
    places = on_sphere(np.array([[0, 179], [0, -179], [0, 170], [0, 20], [0, 21]]))
    graph = nearest_graph("abcde", places, 1)
    assert graph == {"a": ("b", "c"), "b": ("a",), "c": ("a", "e"), "d": ("e",), "e": ("c", "d")}
