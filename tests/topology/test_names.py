"""Files whose nodes are not 0 to n-1, against the graph that networkx wrote into them."""

import json

import networkx as nx
import numpy as np
import pytest
from scipy.io import mmwrite

from decentralized.errors import InputError
from decentralized.topology import GraphSettings, files, node_names, read_graph, write_graph

FAMILIES = nx.florentine_families_graph()
GAPS = nx.relabel_nodes(nx.random_regular_graph(3, 12, seed=0), lambda node: 7 * node**2 + 3)


def as_json(convert):
    return lambda graph, path: path.write_text(json.dumps(convert(graph)))


def as_table(convert, **options):
    return lambda graph, path: convert(graph).to_csv(path, **options)


WRITERS = {
    "g.edgelist": nx.write_edgelist,
    "g.txt.gz": lambda graph, path: nx.write_edgelist(graph, path, delimiter="\t", data=False),
    "g.adjlist": nx.write_adjlist,
    "g.adjlist.bz2": nx.write_multiline_adjlist,
    "g.gml": nx.write_gml,
    "g.graphml": nx.write_graphml,
    "g.gexf": nx.write_gexf,
    "g.net": nx.write_pajek,
    "links.json": as_json(lambda graph: nx.node_link_data(graph, edges="links")),
    "adjacency.json": as_json(nx.adjacency_data),
    "cytoscape.json": as_json(nx.cytoscape_data),
    "lists.json": as_json(nx.to_dict_of_lists),
    "edges.csv": as_table(nx.to_pandas_edgelist),
    "edges.tsv": as_table(nx.to_pandas_edgelist, sep="\t"),
    "matrix.csv": as_table(nx.to_pandas_adjacency),
    "matrix.tsv": as_table(nx.to_pandas_adjacency, sep="\t", decimal=","),
}


def read(path, text):
    path.write_text(text, encoding="utf-8")
    return read_graph(path)


def by_name(graph):
    return nx.relabel_nodes(graph, dict(enumerate(node_names(graph))))


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("graph", [FAMILIES, GAPS], ids=["names", "gaps"])
def test_what_networkx_writes_is_read_with_its_names(tmp_path, name, graph):
    if name.endswith("sv"):
        pytest.importorskip("pandas")
    WRITERS[name](graph, tmp_path / name)
    found, expected = read_graph(tmp_path / name), nx.relabel_nodes(graph, str)
    assert list(found) == list(range(len(graph)))
    assert by_name(found).edges == expected.edges
    assert graph is FAMILIES or node_names(found) == [str(node) for node in sorted(graph)]


@pytest.mark.parametrize("write", [nx.write_graph6, nx.write_sparse6])
def test_graph6_is_told_by_its_header(tmp_path, write):
    write(nx.petersen_graph(), tmp_path / "g")
    assert read_graph(tmp_path / "g").edges == nx.petersen_graph().edges


@pytest.mark.parametrize("matrix", [nx.to_scipy_sparse_array, nx.to_numpy_array])
def test_matrix_market_keeps_its_isolated_nodes(tmp_path, matrix):
    graph = nx.empty_graph(6)
    nx.add_path(graph, [1, 2, 4])
    mmwrite(tmp_path / "g.mtx", matrix(graph))
    found = read_graph(tmp_path / "g.mtx")
    assert (len(found), found.edges) == (6, graph.edges)


def test_the_two_sides_of_a_konect_graph_are_different_nodes(tmp_path):
    (tmp_path / "out.g").write_text("% bip unweighted\n% 3 2 2\n1 1\n1 2\n2 2\n")
    found = read_graph(tmp_path / "out.g")
    assert node_names(found) == ["left 1", "right 1", "right 2", "left 2"]
    assert sorted(found.edges) == [(0, 1), (0, 2), (2, 3)]


@pytest.mark.parametrize(
    ("name", "text", "names"),
    [
        (
            "g.txt",
            "# Nodes: 4 Edges: 4\n# FromNodeId\tToNodeId\n31\t40\n10\t25\n25\t31\n40\t10",
            "10|25|31|40",
        ),
        ("g.adjlist", "1 2 4\n2 3\n3 4\n4", "1|2|3|4"),
        ("g.adjlist", "4 4\n10 25 40\n25 31\n31 40", "10|25|31|40"),
        ("g.adj", "4\n2 4\n1 3\n2 4\n1 3\n", "1|2|3|4"),
        ("g.adj", "2 4\n1 3\n2 4\n1 3\n", "1|2|3|4"),
        ("g.edges", "0 1\n1 2\n2 3\n3 0", ""),
        ("g.csv", 'Links\nFrom;To\nSan José;C#\nC#;"a;b"\n"a;b";7\n7;San José', "San José|C#|a;b|7"),
        ("g.txt", "a -> b c\nb c -> d\nd -- e\ne -> a", "a|b c|d|e"),
        ("g.csv", ",b,a,c,d\na,1,0,0,1\nb,0,1,1,0\nc,1,0,0,1\nd,0,1,1,0", "a|b|c|d"),
        ("g.txt", "é b\nb c\nc d\nd e\u0301", "é|b|c|d"),
        ("g.txt", "u v\nv w\nw x\nx u", "u|v|w|x"),
        ("g.txt", "10.0.0.1 http://b\nhttp://b c # note\nc d\nd 10.0.0.1 0.5", "10.0.0.1|http://b|c|d"),
        ("g.csv", "a,b,c,d\n0,2,0,1\n2,0,1,0\n0,1,0,1\n1,0,1,0", "a|b|c|d"),
        (
            "g.gw",
            "LEDA.GRAPH\nstring\nint\n-2\n4\n|{a}|\n|{b}|\n|{c}|\n|{d}|\n4\n"
            "1 2 0 |{}|\n2 3 0 |{}|\n3 4 0 |{}|\n4 1 0 |{}|",
            "a|b|c|d",
        ),
    ],
)
def test_a_ring_of_four_gains_no_node(tmp_path, name, text, names):
    graph = read(tmp_path / name, text)
    assert (len(graph), graph.edges, "|".join(node_names(graph))) == (4, nx.cycle_graph(4).edges, names)


@pytest.mark.parametrize("ending", [".csv", ".adj", ".adjlist"])
@pytest.mark.parametrize("size", [3, 5, 50])
@pytest.mark.parametrize(("kind", "format"), [("directed", "%d"), ("weights", "%d"), ("mixing", "%.18e")])
def test_a_matrix_is_read_under_every_name(tmp_path, ending, size, kind, format):
    ring = np.roll(np.eye(size), 1, axis=1)
    matrix = {
        "directed": ring + np.eye(size),
        "weights": 7 * (ring + ring.T),
        "mixing": (ring + np.eye(size)) / 2,
    }
    np.savetxt(tmp_path / f"g{ending}", matrix[kind], format, delimiter="," if ending == ".csv" else " ")
    assert read_graph(tmp_path / f"g{ending}").edges == nx.cycle_graph(size).edges


@pytest.mark.parametrize("size", [3, 4, 25])
def test_the_lists_of_a_complete_graph_are_square_but_no_matrix(tmp_path, size):
    for ending in (".adj", ".adjlist"):
        write_graph(nx.complete_graph(size), tmp_path / f"g{ending}")
        assert read_graph(tmp_path / f"g{ending}").edges == nx.complete_graph(size).edges


def test_published_gml_repeats_edges_and_labels(tmp_path):
    nodes = 'node [ id 5 label "Paris" ] node [ id 2 label "Paris" ] node [ id 9 label "Köln" ]'
    graph = read(tmp_path / "g.gml", f"graph [ {nodes} {'edge [ source 5 target 9 ] ' * 2}]")
    assert (node_names(graph), list(graph.edges)) == (["Paris", "Paris", "Köln"], [(1, 2)])


@pytest.mark.parametrize("ending", files.KEEP_NAMES)
def test_names_survive_a_conversion_and_a_schedule(tmp_path, ending):
    graph = read(tmp_path / "g.csv", 'source,target\nKöln,"<a & ""b"">"\nKöln,Oslo')
    write_graph(graph, tmp_path / f"g{ending}")
    settings = GraphSettings(file=str(tmp_path / f"g{ending}"), schedule="one-peer")
    assert node_names(settings.build(0)) == ["Köln", '<a & "b">', "Oslo"]


def test_a_packed_file_has_the_limit_of_a_plain_one(tmp_path, monkeypatch):
    nx.write_edgelist(nx.path_graph(500), tmp_path / "g.gz")
    monkeypatch.setattr(files, "MAX_BYTES", 3000)
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        read_graph(tmp_path / "g.gz")
