"""`decentralized graph`: make, describe, draw and convert graphs."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from decentralized.cli import flags

if TYPE_CHECKING:
    import networkx as nx

app = typer.Typer(
    help="Make, describe, draw and convert graphs.\n\n"
    "\b\nExample:\n  decentralized graph make ring --nodes 16 -o ring.edges",
    no_args_is_help=True,
)

_FORMATS = ".edges, .txt, .edgelist, .csv, .tsv, .adj, .adjlist, .graphml or .gml"

GraphFile = Annotated[
    Path,
    typer.Argument(metavar="FILE", help="A list of edges or neighbours, a matrix, GraphML, GML and others."),
]
GraphOut = Annotated[Path, flags.output("FILE", f"Ends in {_FORMATS}.")]


@app.command()
def make(
    spec: Annotated[str, typer.Argument(metavar="SPEC")],
    nodes: Annotated[int, typer.Option("--nodes", "-n", metavar="N", help="The number of nodes.")],
    out: GraphOut,
    seed: Annotated[int, typer.Option(metavar="S", help="Chooses among the random graphs.")] = 0,
) -> None:
    """Make a connected graph.

    SPEC is ring, line, star, complete, torus, exponential, regular:DEGREE,
    smallworld:DEGREE:PROBABILITY or erdos:PROBABILITY.

    \b
    Example:
      decentralized graph make regular:4 --nodes 16 --seed 1 -o regular.edges
    """
    from decentralized.topology.files import check_graph_name
    from decentralized.topology.specs import make_graph

    check_graph_name(out)
    _write(make_graph(spec, nodes, seed), out)


@app.command()
def info(
    file: GraphFile,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Print a graph's size, diameter and spectral gap.

    The larger the gap, the faster gossip brings the nodes to agree.

    \b
    Example:
      decentralized graph info regular.edges --json
    """
    from decentralized.topology import describe, node_names

    facts = describe(graph := _read(file))
    if as_json:
        print(json.dumps(dataclasses.asdict(facts)))
        return
    degrees = " to ".join(map(str, sorted({facts.min_degree, facts.max_degree})))
    bounds = "" if facts.diameter_exact else f" to {facts.diameter_at_most} (bounds)"
    print(f"nodes         {facts.nodes}")
    if names := node_names(graph):
        print(f"names         from {names[0]!r:.40} (node 0) to {names[-1]!r:.40} (node {len(names) - 1})")
    print(f"edges         {facts.edges}")
    print(f"degree        {degrees}")
    print(f"connected     {'yes' if facts.connected else f'no, {facts.parts} parts'}")
    print(f"diameter      {facts.diameter if facts.connected else 'infinite'}{bounds}")
    print(f"spectral gap  {facts.spectral_gap:.4g}{'' if facts.spectral_gap_exact else ' (estimate)'}")


@app.command()
def draw(
    file: GraphFile,
    out: Annotated[Path, flags.output("FILE", "Ends in .png, .svg or .pdf.")],
) -> None:
    """Draw a graph.

    \b
    Example:
      decentralized graph draw regular.edges -o regular.png
    """
    from decentralized.plots.graph import plot_graph

    plot_graph(_read(file), out, title=file.name)
    print(f"wrote {out}")


@app.command()
def convert(file: GraphFile, out: GraphOut) -> None:
    """Write a graph in another format.

    \b
    Example:
      decentralized graph convert regular.edges -o regular.graphml
    """
    from decentralized.topology import node_names
    from decentralized.topology.files import KEEP_NAMES, check_graph_name

    check_graph_name(out)
    _write(graph := _read(file), out)
    if node_names(graph) and out.suffix.lower() not in KEEP_NAMES:
        print(f"its nodes are numbered from 0; {' and '.join(KEEP_NAMES)} would keep their names")


def _read(file: Path) -> "nx.Graph":
    from decentralized.topology import disconnection_warning, read_graph

    graph = read_graph(file)
    if warning := disconnection_warning(graph):
        print(f"warning: {file}: {warning}", file=sys.stderr)
    return graph


def _write(graph: "nx.Graph", out: Path) -> None:
    from decentralized.topology import write_graph

    write_graph(graph, out)
    print(f"wrote {out}: {len(graph)} nodes, {graph.number_of_edges()} edges")
