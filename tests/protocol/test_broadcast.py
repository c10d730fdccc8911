import networkx as nx
from hypothesis import given
from hypothesis import strategies as st

from tests.protocol.wires import Wires, faults

graphs = st.builds(nx.gnp_random_graph, st.integers(1, 9), st.sampled_from([0.3, 0.6]), st.integers(0, 999))
values = st.lists(st.sampled_from([None, 0, 1.5, "a", b"b", [1, {"c": 2}]]), min_size=9, max_size=9)


def gather(wires, name, values, nodes=None):
    heard = wires.run({n: wires[n].broadcast.all_gather(name, values[n]) for n in nodes or wires.machines})
    return {node: wires[node].broadcast.by_node(values) for node, values in heard.items()}


@given(faults, graphs, values, st.sets(st.integers(1, 8), max_size=3))
def test_each_node_hears_exactly_those_that_living_nodes_connect_it_to(faults, graph, values, dead):
    wires, living = Wires(graph, dead=dead, **faults), graph.subgraph(graph.nodes - dead)
    for name, said in (("first", values), ("second", values[::-1])):
        assert gather(wires, name, said) == {
            node: {other: said[other] for other in nx.node_connected_component(living, node)}
            for node in living
        }
    assert not any(map(wires.refusals, graph))


@given(faults, st.integers(0, 4))
def test_a_node_that_starts_again_is_told_everything_again(faults, node):
    wires = Wires(nx.path_graph(5), **faults)
    gather(wires, "name", "abcde")
    wires.settle()
    wires.start(node)
    assert gather(wires, "name", "abcde", [node]) == {node: dict(enumerate("abcde"))}


def test_a_node_that_says_nothing_is_given_up_after_the_patience():
    wires = Wires(nx.cycle_graph(5), patience=50)
    heard = gather(wires, "name", "abcde", range(4))
    assert heard == {key: dict(enumerate("abcd")) for key in range(4)} and 50 <= wires.now < 51


def test_a_value_that_all_say_crosses_a_link_once_for_each_relay_not_for_each_node():
    def cost(values):
        wires = Wires(nx.star_graph(19))
        gather(wires, "name", values)
        return wires[0].links.traffic.values

    assert 4 * cost([bytes(1000)] * 20) < cost([bytes([node]) * 1000 for node in range(20)])
