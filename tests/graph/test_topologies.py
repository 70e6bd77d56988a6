import networkx as nx
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from peer.errors import BaygoError
from peer.graph.topologies import from_edges, named_graph


def build(name, size, seed=0):
    return nx.Graph(named_graph(name, [f"a{number}" for number in range(size)], seed))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ring", nx.cycle_graph(12)),
        ("line", nx.path_graph(12)),
        ("star", nx.star_graph(11)),
        ("grid", nx.grid_2d_graph(3, 4)),
        ("Complete", nx.complete_graph(12)),
    ],
)
def test_named_graphs_have_their_shape(name, expected):
    assert nx.is_isomorphic(build(name, 12), expected)


@given(
    st.sampled_from([None, "ring", "line", "star", "grid", "complete", "geometric"]),
    st.integers(1, 40),
)
def test_every_size_is_connected(name, size):
    graph = build(name, size)
    assert len(graph) == size and nx.is_connected(graph)


@given(st.integers(3, 40), st.integers(2, 9), st.integers(0, 99))
def test_regular_graphs_are_regular_and_connected(size, degree, seed):
    assume(degree < size and size * degree % 2 == 0)
    graph = build(f"regular:{degree}", size, seed)
    assert {each for _, each in graph.degree} == {degree} and nx.is_connected(graph)


def test_the_default_is_complete_up_to_five_and_then_has_short_paths_of_degree_four():
    assert nx.is_isomorphic(build(None, 5), nx.complete_graph(5))
    large = build(None, 300)
    assert {each for _, each in large.degree} == {4} and nx.diameter(large) <= 9


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([("a", "b"), ("c", "d")], "a cannot reach c, d"),
        ([("b", "b")], "b lists itself"),
        ([("a", "e")], "e, which is not a member"),
    ],
)
def test_a_bad_graph_is_refused_by_name(edges, message):
    with pytest.raises(BaygoError, match=message):
        from_edges(["a", "b", "c", "d"], edges)
