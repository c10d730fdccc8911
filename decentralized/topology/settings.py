"""The `[graph]` table."""

import logging
from pathlib import Path
from typing import Literal, Self

import networkx as nx
from pydantic import Field, field_validator, model_validator

from decentralized.errors import InputError
from decentralized.settings import Settings
from decentralized.topology.files import read_graph
from decentralized.topology.names import node_names, with_names
from decentralized.topology.schedule import Matching, OnePeer, RandomRegular, Schedule, Static
from decentralized.topology.specs import FORMS, MAX_NODES, Spec, check_regular, make_graph

DEFAULT_NODES = 8
DEFAULT_DEGREE = 4


class GraphSettings(Settings):
    spec: str | None = None
    """The kind of graph to make, such as `ring`; by default `regular:4`, or `complete` below 5 nodes."""
    file: str | None = None
    """A graph file to read, in place of `spec`."""
    nodes: int | None = Field(None, ge=1, le=MAX_NODES)
    """How many nodes there are: by default 8, and with a `file` as many as it has."""
    schedule: Literal["static", "one-peer", "matching", "random-regular"] = "static"
    """Which links each round uses."""
    degree: int = Field(DEFAULT_DEGREE, ge=1)
    """How many neighbours a node has in each round of `random-regular`, at most all other nodes."""

    @staticmethod
    def key_for(argument: str) -> Literal["spec", "file"]:
        """The key that a `--graph FILE|SPEC` argument sets.

        What is neither a known SPEC nor like a path counts as a SPEC, so that a typo gets a suggestion.
        """
        kind = argument.partition(":")[0].strip().lower()
        if kind in FORMS:
            return "spec"
        return "file" if set(kind) & set("./") or "\\" in argument or Path(argument).is_file() else "spec"

    def build(self, seed: int) -> nx.Graph:
        """The graph of all links that the schedule may use.

        "one-peer" and "random-regular" bring their own links, and take only the number of nodes from here.
        """
        given = None if self.file is None else read_graph(self.file)
        nodes = self.nodes or DEFAULT_NODES if given is None else len(given)
        if self.nodes not in (None, nodes):
            raise InputError(f"{self.file} has {nodes} nodes, but {self.nodes} were asked for")
        if self.schedule == "one-peer":
            return _named_like(given, make_graph("exponential", nodes))
        if self.schedule == "random-regular":
            self._round_degree(nodes)  # refuse it now, before any node starts
            return _named_like(given, make_graph("complete", nodes))
        if given is not None:
            return given
        return make_graph(self.spec or ("regular:4" if nodes > 4 else "complete"), nodes, seed)

    def make_schedule(self, graph: nx.Graph, seed: int) -> Schedule:
        """`graph` is what `build` returned."""
        match self.schedule:
            case "one-peer":
                return OnePeer(graph)
            case "matching":
                return Matching(graph, seed)
            case "random-regular":
                return RandomRegular(graph, seed, self._round_degree(len(graph)))
        return Static(graph)

    def _round_degree(self, nodes: int) -> int:
        degree = min(self.degree, nodes - 1)
        try:
            check_regular(nodes, degree)
        except InputError as error:
            raise InputError(f"graph.degree = {self.degree} on {nodes} nodes: {error}") from None
        return degree

    @field_validator("spec")
    @classmethod
    def _known_spec(cls, spec: str | None) -> str | None:
        if spec is not None:
            Spec.parse(spec)
        return spec

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.spec is not None and self.file is not None:
            raise ValueError("give either spec or file, not both")
        # No refusal: a sweep over schedules sets it for all. A resolved experiment holds the default.
        if self.degree != DEFAULT_DEGREE and self.schedule != "random-regular":
            logging.getLogger(__name__).warning(
                f"graph.degree has no effect on the schedule {self.schedule!r}. "
                f"For a fixed graph of that degree, set graph.spec = 'regular:{self.degree}'."
            )
        return self


def _named_like(given: nx.Graph | None, graph: nx.Graph) -> nx.Graph:
    return graph if given is None else with_names(graph, node_names(given))
