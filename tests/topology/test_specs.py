import networkx as nx
import pytest

from decentralized.errors import InputError
from decentralized.topology import make_graph

FIXED = ["ring", "line", "star", "complete", "torus", "exponential"]
RANDOM = ["regular:2", "regular:4", "smallworld:4:0.3", "erdos:0.2"]


@pytest.mark.parametrize("spec", FIXED + RANDOM)
def test_every_spec_is_connected_simple_and_numbered(spec):
    for nodes in [1, 5, 8, 17, 64] + ([2, 3, 4] if spec in FIXED else []):
        graph = make_graph(spec, nodes, 3)
        assert list(graph) == list(range(nodes))
        assert nx.is_connected(graph)
        assert nx.number_of_selfloops(graph) == 0


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("Ring", nx.cycle_graph(12)),
        ("line", nx.path_graph(12)),
        ("star", nx.star_graph(11)),
        ("complete", nx.complete_graph(12)),
        ("torus", nx.grid_2d_graph(3, 4, periodic=True)),
        ("exponential", nx.circulant_graph(12, [1, 2, 4, 8])),
        ("smallworld:4:0,0", nx.circulant_graph(12, [1, 2])),
    ],
)
def test_shapes(spec, expected):
    assert nx.is_isomorphic(make_graph(spec, 12), expected)


@pytest.mark.parametrize("spec", RANDOM)
def test_the_seed_decides(spec):
    assert make_graph(spec, 30, 1).edges == make_graph(spec, 30, 1).edges != make_graph(spec, 30, 2).edges


@pytest.mark.parametrize("seed", range(4))
def test_regular_is_the_graph_of_networkx(seed):
    assert make_graph("regular:4", 16, seed).edges == nx.random_regular_graph(4, 16, seed=seed).edges


def test_a_nearly_complete_regular_graph_is_found():
    assert {degree for _, degree in make_graph("regular:96", 100).degree} == {96}


@pytest.mark.parametrize(
    ("spec", "nodes", "message"),
    [
        ("rnig", 8, "Did you mean 'ring'"),
        ("regular", 8, "regular:DEGREE"),
        ("ring:2", 8, "write ring"),
        ("regular:4", 4, "at least 5 nodes"),
        ("regular:3", 7, "even number"),
        ("regular:1", 8, "pairs"),
        ("smallworld:3:0.1", 8, "even"),
        ("erdos:nan", 8, "between 0 and 1"),
        ("erdos:0", 8, "Raise the probability"),
        ("complete", 100_000, "limit"),
        ("ring", 0, "between 1 and"),
    ],
)
def test_impossible_graphs_are_explained(spec, nodes, message):
    with pytest.raises(InputError, match=message):
        make_graph(spec, nodes)


@pytest.mark.parametrize("probability", ["1e-17", "1e-320"])
def test_a_probability_that_rounds_to_nothing_is_refused(probability):
    with pytest.raises(InputError, match="Raise the probability"):
        make_graph(f"erdos:{probability}", 3)
