import contextlib
import re
import shlex
from pathlib import Path

import networkx as nx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from decentralized.errors import InputError
from decentralized.topology import make_graph, read_graph, write_graph

ENDINGS = [".edges", ".txt", ".edgelist", ".csv", ".tsv", ".adj", ".adjlist", ".graphml", ".gml"]
LINE = nx.path_graph(4)
GRAPHML = '<graphml><graph><node id="a"/>{}</graph></graphml>'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("graphs")


def read(folder, name, text):
    (folder / name).write_text(text, encoding="utf-8")
    return read_graph(folder / name)


def same(a, b):
    return list(a) == sorted(b) and a.edges == b.edges


@given(st.integers(1, 9), st.floats(0, 1), st.integers(0, 99))
def test_every_format_round_trips_with_isolated_nodes(folder, nodes, density, seed):
    graph = nx.gnp_random_graph(nodes, density, seed)
    for ending in ENDINGS:
        write_graph(graph, folder / f"g{ending}")
        assert same(read_graph(folder / f"g{ending}"), graph), ending


@pytest.mark.parametrize(
    ("ending", "write", "load"),
    [
        (".edgelist", nx.write_edgelist, lambda path: nx.read_edgelist(path, nodetype=int)),
        (".adjlist", nx.write_adjlist, lambda path: nx.read_adjlist(path, nodetype=int)),
        (".graphml", nx.write_graphml, lambda path: nx.read_graphml(path, node_type=int)),
    ],
)
def test_networkx_reads_ours_and_we_read_its(tmp_path, ending, write, load):
    graph, path = nx.random_regular_graph(3, 12, seed=0), tmp_path / f"g{ending}"
    write(graph, path)
    assert same(read_graph(path), graph)
    write_graph(graph, path)
    assert load(path).edges == graph.edges


@pytest.mark.parametrize(
    "text",
    [
        "4\n0 1\n1 0\n1 2\n2 1\n2 3\n3 2",
        "0 1\n1 2\n1 2\n2 2\n3 2\n",
        "# note\n\nMy graph of 2025\nNodes: 4\nu v\n0\t1 # first\n\n1  2\n2 3\n",
        "4;;\n0;1;0,5\n;;\n1;2;1,5\n2;3;1\n",
        "0 1 {}\n1 2 {'weight': 2, 'kind': 'x'}\n2 3 {}",
        "sep=,\nSource,Target,Type,Weight\n0,1,Undirected,1\n1,2,Undirected,1\n2,3,Undirected,1",
        "weight,from,to\n7,0,1\n7,1,2\n7,2,3",
        ",a,b\n0,2,3\n1,0,1\n2,1,2",
        ";source;target\n0;2;3\n1;0;1\n2;1;2",
        "\tsource\ttarget\n0\t2\t3\n1\t0\t1\n2\t1\t2",
        '"0","1"\n1.0,2.0\n2.000e+00 3.000e+00',
        "(0, 1)\n1 -- 2\n2 -> 3",
        "1 2\n2 3\n3 4",
        "```text\n1 2\n2 3\n3 4\n```",
        "4\n1 2\n2 3\n3 4",
        "4\n3 2\n1 2\n3 4",
        "source,target,a,b\n1,0,1,1\n2,1,1,1\n3,2,1,1",
        "0 1 1\n1 2 1\n2 3 1",
        "0 1 9\n1 2 0\n2 3 17",
        "0 1 1 1700\n1 0 1 1701\n1 2 5 1702\n2 1 1 1703\n2 3 1 1704\n3 2 1 1705",
        "4 6\n0 1\n1 0\n1 2\n2 1\n2 3\n3 2",
        "4 6\n1 2\n2 1\n2 3\n3 2\n3 4\n4 3",
        "4 3\n10 25\n25 31\n31 40",
        "3 4\n10 25\n25 31\n31 40",
        "%%MatrixMarket matrix coordinate pattern symmetric\n4 4 3\n2 1\n3 2\n4 3",
        "% asym positive\n1 2 1 1700\n2 3 1 1701\n3 4 1 1702",
        'source,target\n"(0, 0)","(0, 1)"\n"(0, 1)","(1, 1)"\n"(1, 1)","(1, 0)"',
    ],
)
def test_edge_lists_as_people_save_them(folder, text):
    assert same(read(folder, "g.edges", text), LINE)


@pytest.mark.parametrize(
    "text",
    [
        "4\n1\n0 2\n1 3\n2",
        "\nA line\n4\n\n1\n\n0,2\n\n# note\n1;3\n\n2\n\n",
        "1\n0 2\n1 3\n2\n",
        "4\n1\n2\n3\n\n",
        "0: 1\n2: 1 3\n",
    ],
)
def test_adjacency_lists_as_people_save_them(folder, text):
    assert same(read(folder, "g.ADJ", text), LINE)


def test_an_isolated_node_is_told_from_stray_blank_lines(folder):
    graph = read(folder, "g.adj", "4\n\n\n2\n\n\n\n0 3\n\n2\n\n")
    assert sorted(graph.edges) == [(0, 2), (2, 3)]


def test_graphml_attributes_and_directions_are_ignored(folder):
    edge = '<edge source="a" target="b" directed="true"><data key="unknown">0,5</data></edge>'
    text = '\n<?xml version="1.0"?><!DOCTYPE graphml SYSTEM "graphml.dtd">' + GRAPHML
    assert same(read(folder, "g.graphml", text.format(edge + '<node id="b"/>')), nx.path_graph(2))


def test_graphml_names_are_numbered_in_order(folder):
    nx.write_graphml(nx.path_graph(["d", "a", "c", "b"]), folder / "g.xml")
    assert same(read_graph(folder / "g.xml"), LINE)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g.mtx", "%%MatrixMarket matrix coordinate pattern general\n2 5 1\n1 4", ": .*this is 2 by 5"),
        ("g.mtx", "%%MatrixMarket matrix coordinate pattern general\n5 5 3\n1 4", ": .*Truncated"),
        ("g.edges", "# nothing\n", ": holds no graph"),
        ("g.edges", "3\n0 1\n1 2\n2 7", ", line 4: there is no node 7"),
        ("g.edges", "O 1\n1 2", ", line 1: 'O' is not a node id"),
        ("g.edges", "0 1\n1 -2", ", line 2: '-2' is not a node id"),
        ("g.edges", "0 1\n1 2.5", ", line 2: '2.5' is not a node id"),
        ("g.edges", "0 1\n1 1.000", ", line 2: '1.000' is not a node id"),
        ("g.edges", "0,1,2\n,1,2", ", line 2: '' is not a node id"),
        ("g.edges", "0 1\n2", ", line 2: an edge needs two"),
        ("g.edges", "1,010\t2,500\n" * 9, ", line 1: 4 columns"),
        ("g.edges", "0 1 2 3\n1 0", ", line 1: 4 columns"),
        ("g.edges", "0 1 1\n0 2 1\n0 3 0\n1 2 1\n1 3 0\n2 3 1", ", line 3: .*a 0 may mean no edge"),
        ("g.edges", "4 3\n0 1\n1 2\n2 3", ", line 1: this may be an edge"),
        ("g.edges", "5 4\n1 2\n1 3\n1 4\n1 5", ", line 1: this may be an edge"),
        ("g.txt", "0 1 3\n1 0 2\n2 1 3\n3 0 2", ", line 1: these may be edges with weights"),
        ("g.csv", "source,target\nNaN,1\n1,2", ", line 2: 'NaN' is not a node id"),
        ("g.edges", "6 2\n0 1\n1 2", ", line 1: this may be an edge"),
        ("g.edges", "3 2\n0 1\n1 0\n0 2\n2 0", ", line 1: this may be an edge"),
        ("g.edges", "99999999999\n0 1", ", line 1: .*limit"),
        ("g.edges", "4 9\n0 1\n1 2\n2 3", ", line 1: this seems to state 4 nodes and 9 edges, but 3"),
        ("g.adjlist", "3\n0 1\n1 2", ", line 1: this may be an isolated node"),
        ("g.csv", "person,friend\nAda,Bo\nBo,Cy", ", line 1: this may be a heading"),
        ("g.csv", "source,target\nAda,Bo\n#N/A,Cy", ", line 3: '#N/A' is not a node's name"),
        ("g.csv", "source,target\nAda,Bo\nCy,", ", line 3: '' is not a node's name"),
        ("g.txt", "Rome Oslo\nOslo New York", ", line 2: an edge is two names"),
        ("g.txt", "(0, 0) (0, 1) {}\n(0, 1) (1, 1) {}", ", line 1: an edge needs two"),
        ("g.adjlist", "0 1 0 1\n1 0 1 0\n0 1 0 1", ", line 1: this looks like an adjacency matrix"),
        ("g.adjlist", "0 1 0 1\n1 0 1 0\n0 x 0 1\n1 0 1 0", ", line 3: this looks like an adjacency matrix"),
        ("g.csv", ",a,b,c\na,0,1,0\nb,1,0,1\nd,0,1,0", ", line 4: .*no column 'd'"),
        ("g.csv", ",a,b,c\na,0,1,0\nb,1,0,1\nc,0,1,0\nSum,1,2,1", ", line 2: this looks like an adjacency"),
        ("g.csv", ",a,b,c,All\na,0,1,0,1\nb,1,0,1,2\nc,0,1,0,1\nAll,1,2,1,4", ", line 5: these are the sums"),
        ("g.txt", "Oslo Rome\nROME. Lima", ", line 2: 'ROME.' may be the node 'Rome'"),
        ("g.csv", 'from,to,km\nOslo,"New\nYork",1\nOslo,Rome,1', ", line 3: .* is not a node's name"),
        ("g.gml", "graph [\nnode [ id 0 ]\nnode [ id ? ]\n]", ", line 3: not valid GML"),
        ("g.gml", "graph [ node [ id 0 ] edge [ source 0 target 1 ] ]", ": .*undefined target 1"),
        ("g.gexf", '<!DOCTYPE g [<!ENTITY a "b">]><gexf>&a;</gexf>', ", line 1: a DOCTYPE"),
        ("g.json", '{"nodes": [{"id": 1}], "links": [{"source": 1, "target": 2}]}', ": .*2, which is not"),
        ("g.net", "*Vertices 2\n1 a\n2 b\n*Edgeslist\n1 2", ", line 4: .*Edgeslist is not read"),
        ("g.s6", ":~~~~~~~~", ": states more than the limit"),
        ("g.dot", "graph {\n0 -- 1\n}", ": DOT is not read"),
        ("g.gpickle", "", ": a pickle can run any code"),
        ("g.txt.gz", "0 1", ": cannot unpack"),
        ("g.adj", "4\n1\n0 2", ", line 3: .*4 nodes, but has 2"),
        ("g.adj", "3\n1\n0 2\n1 3\n2", ", line 4: there is no node 3"),
        ("g.adj", "0 1 2\n1 2\n2", ", line 1: .*adjlist"),
        ("g.graphml", "<graphml>\n<graph>\n</graphml>", ", line 3: not valid XML"),
        ("g.graphml", '<!DOCTYPE g [<!ENTITY a "b">]><graphml>&a;</graphml>', ", line 1: a DOCTYPE"),
        pytest.param("g.graphml", "<a>" * 99999 + "</a>" * 99999, ": should hold one", id="deep"),
        ("g.graphml", GRAPHML.format("</graph><graph>"), ": should hold one"),
        ("g.graphml", GRAPHML.format('<edge source="a" target="b"/>'), ": .*'b'.* not declared"),
        ("g.graphml", GRAPHML.format('<node id="b"><graph/></node>'), ": .*'b' holds a nested graph"),
        ("g.graphml", GRAPHML.format("<node/>"), ": .*a <node> has no id"),
        ("g.graphml", GRAPHML.format("<hyperedge/>"), ": .*hyperedges"),
    ],
)
def test_what_is_wrong_or_ambiguous_names_its_line(folder, name, text, message):
    with pytest.raises(InputError, match=name + message):
        read(folder, name, text)


@given(st.text('0123 ,;:ab{"\n\n'), st.sampled_from([".edges", ".adj", ".adjlist"]))
def test_any_text_is_read_or_refused(folder, text, ending):
    with contextlib.suppress(InputError):
        assert len(read(folder, f"g{ending}", re.sub(r"\d{4,}", "7", text))) > 0


def test_a_failed_write_leaves_nothing_behind(tmp_path):
    (tmp_path / "taken.edges").mkdir()
    for name in ("taken.edges", "g.png"):
        with pytest.raises(InputError, match=name):
            write_graph(LINE, tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["taken.edges"]


def test_the_files_of_decentralizepy_load(reference):
    for path in (reference / "graphs").iterdir():
        count, *rows = [list(map(int, line.split())) for line in path.read_text().splitlines()]
        expected = nx.empty_graph(count[0])
        expected.update(nx.Graph(dict(enumerate(rows)) if path.suffix == ".adj" else rows))
        assert same(read_graph(path), expected), path


def test_the_ready_graphs_match_their_commands():
    ready = Path(__file__).parents[2] / "graphs"
    commands = re.findall(r"^decentralized graph make (.*)", (ready / "README.md").read_text(), re.MULTILINE)
    made = {words[-1]: (words[0], int(words[2])) for words in map(shlex.split, commands)}
    assert set(made) == {f"graphs/{path.name}" for path in ready.glob("*.edges")}
    for name, (spec, nodes) in made.items():
        assert same(read_graph(ready.parent / name), make_graph(spec, nodes)), name
