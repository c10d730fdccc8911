import networkx as nx
import numpy as np
import pytest
from matplotlib.figure import Figure

from decentralized.errors import InputError
from decentralized.plots.graph import draw_graph, plot_graph
from decentralized.topology import make_graph, read_graph
from decentralized.topology.layout import layout

PARTS = nx.disjoint_union_all([nx.cycle_graph(5), nx.star_graph(4), nx.empty_graph(2)])


@pytest.mark.parametrize("graph", [nx.empty_graph(1), make_graph("star", 9), make_graph("torus", 16), PARTS])
def test_every_node_and_edge_is_drawn_in_a_place_of_its_own(graph):
    draw_graph(axes := Figure().add_subplot(), graph)
    edges, nodes = axes.collections
    assert len(edges.get_segments()) == len(graph.edges)
    assert len(np.unique(np.asarray(nodes.get_offsets()).round(2), axis=0)) == len(graph)
    assert [label.get_text() for label in axes.texts] == [str(node) for node in graph]


def test_nodes_carry_the_names_of_their_file(tmp_path):
    (tmp_path / "g.txt").write_text("Oslo $Rome$\n$Rome$ 7")
    draw_graph(axes := Figure().add_subplot(), read_graph(tmp_path / "g.txt"))
    assert [label.get_text() for label in axes.texts] == ["Oslo", "$Rome$", "7"]


def test_neighbours_lie_close_in_a_large_graph():
    graph = nx.convert_node_labels_to_integers(nx.grid_2d_graph(30, 30))
    ends = layout(graph)[np.array(graph.edges)]
    assert np.linalg.norm(ends[:, 0] - ends[:, 1], axis=1).max() < 0.2


def test_the_ending_chooses_the_format(tmp_path):
    plot_graph(PARTS, tmp_path / "g.svg")
    assert "<svg" in (tmp_path / "g.svg").read_text()
    with pytest.raises(InputError, match="should end in"):
        plot_graph(PARTS, tmp_path / "g.edges")
