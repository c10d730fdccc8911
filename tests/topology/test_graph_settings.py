import networkx as nx
import pytest

from decentralized.errors import InputError
from decentralized.topology import GraphSettings, make_graph, write_graph


def test_defaults():
    assert GraphSettings().build(3).edges == make_graph("regular:4", 8, 3).edges
    assert GraphSettings(nodes=4).build(0).edges == nx.complete_graph(4).edges


def test_a_file_gives_its_own_node_count(tmp_path):
    path = str(tmp_path / "g.edges")
    write_graph(nx.path_graph(5), path)
    assert len(GraphSettings(file=path).build(0)) == len(GraphSettings(file=path, nodes=5).build(0)) == 5
    with pytest.raises(InputError, match="has 5 nodes, but 6"):
        GraphSettings(file=path, nodes=6).build(0)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"spec": "ring", "file": "g.edges"}, "either spec or file"),
        ({"spec": "rnig"}, "Did you mean 'ring'"),
        ({"nodes": 0}, "graph.nodes"),
        ({"schedule": "random-regular", "degree": 3, "nodes": 7}, "even number"),
    ],
)
def test_bad_tables_are_refused(table, message):
    with pytest.raises(InputError, match=message):
        GraphSettings.parse(table, "graph").build(0)


def test_a_graph_argument_is_a_spec_or_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").touch()
    assert {GraphSettings.key_for(a) for a in ["Ring", "erdos:0.2", "erdosh:0.2", "rnig"]} == {"spec"}
    assert {GraphSettings.key_for(a) for a in ["ring.edges", "./ring", "mine", r"C:\g"]} == {"file"}


def test_a_degree_that_has_no_effect_gets_a_warning(caplog):
    GraphSettings.parse(GraphSettings().model_dump())
    GraphSettings.parse({"schedule": "random-regular", "degree": 6})
    assert not caplog.messages
    GraphSettings.parse({"degree": 6})
    (message,) = caplog.messages
    assert message.startswith("graph.degree has no effect on the schedule 'static'")
