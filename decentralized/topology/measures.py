"""What a graph means for gossip: whether news reaches everyone, in how many hops, and how fast it mixes."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

import networkx as nx
import numpy as np

# Nodes and edges that the search for the diameter may visit. It keeps the time linear in the graph.
DIAMETER_BUDGET = 40_000_000
EXACT_NODES = 2048  # up to here, the spectral gap comes from all eigenvalues


@dataclass(frozen=True)
class Description:
    nodes: int
    edges: int
    connected: bool
    diameter: int | None  # None when disconnected; a lower bound unless `diameter_exact`
    spectral_gap: float
    parts: int
    min_degree: int
    max_degree: int
    diameter_exact: bool
    diameter_at_most: int | None
    spectral_gap_exact: bool


def describe(graph: nx.Graph) -> Description:
    from scipy.sparse.csgraph import connected_components

    adjacency = adjacency_matrix(graph)
    degrees = np.diff(adjacency.indptr)
    parts = int(connected_components(adjacency, return_labels=False))
    at_least, at_most = _diameter_bounds(adjacency) if parts == 1 else (None, None)
    return Description(
        nodes=len(graph),
        edges=adjacency.nnz // 2,
        connected=parts == 1,
        diameter=at_least,
        spectral_gap=_spectral_gap(adjacency) if parts == 1 else 0.0,
        parts=parts,
        min_degree=int(degrees.min()),
        max_degree=int(degrees.max()),
        diameter_exact=at_least == at_most,
        diameter_at_most=at_most,
        spectral_gap_exact=parts > 1 or len(graph) <= EXACT_NODES,
    )


def disconnection_warning(graph: nx.Graph) -> str | None:
    """A sentence that names the parts of a disconnected graph, largest first."""
    parts = sorted(map(sorted, nx.connected_components(graph)), key=lambda part: (-len(part), part[0]))
    if len(parts) < 2:
        return None
    named = ", ".join(_name_part(graph, part) for part in parts[:8])
    named += f" and {len(parts) - 8} more" if len(parts) > 8 else ""
    return f"the graph is not connected, so its {len(parts)} parts learn nothing from each other: {named}"


def _name_part(graph: nx.Graph, part: list[int]) -> str:
    rest = f", ... {len(part)} nodes" if len(part) > 12 else ""
    names = (repr(graph.nodes[node].get("label", node)).strip("'")[:40] for node in part[:12])
    return "{" + ", ".join(names) + rest + "}"


def adjacency_matrix(graph: nx.Graph) -> Any:
    """Several times faster than `networkx.to_scipy_sparse_array`, which looks up a weight per edge."""
    from scipy.sparse import csr_array

    rows = [adjacent for _, adjacent in sorted(graph.adjacency())]
    starts = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    columns = np.fromiter(itertools.chain.from_iterable(rows), np.int32, starts[-1])
    return csr_array((np.ones(len(columns)), columns, starts), shape=(len(rows), len(rows)))


def _diameter_bounds(adjacency: Any) -> tuple[int, int]:
    """The diameter is the largest eccentricity, and one search bounds every node's.

    From a node of eccentricity e, one at distance d has an eccentricity between max(d, e - d) and
    e + d. Searches start by turns from the most remote and the most central node, until the bounds
    meet or the budget is spent.
    """
    from scipy.sparse.csgraph import dijkstra

    n = adjacency.shape[0]
    if adjacency.nnz == n * (n - 1):
        return min(1, n - 1), min(1, n - 1)
    low, high = np.zeros(n), np.full(n, n - 1.0)
    for search in range(max(4, DIAMETER_BUDGET // (4 * n + adjacency.nnz))):
        start = np.where(low < high, low, np.inf).argmin() if search % 2 else high.argmax()
        distance = dijkstra(adjacency, indices=start)
        eccentricity = distance.max()
        low = np.maximum(low, np.maximum(distance, eccentricity - distance))
        high = np.minimum(high, eccentricity + distance)
        if low.max() == high.max():
            break
    return int(low.max()), int(high.max())


def _spectral_gap(adjacency: Any) -> float:
    """1 minus the second largest eigenvalue modulus of W, where W_ij = 1 / (1 + max(deg_i, deg_j)).

    In L = I - W a tiny gap keeps its digits, and the gap is min(λ_2, 2 - λ_n).
    """
    from scipy.sparse.csgraph import laplacian
    from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh

    n, degrees, weights = adjacency.shape[0], np.diff(adjacency.indptr), adjacency.copy()
    if n == 1:
        return 1.0
    weights.data = 1 / (1 + np.maximum(np.repeat(degrees, degrees), degrees[adjacency.indices]))
    matrix = laplacian(weights).tocsc()
    if n <= EXACT_NODES:
        eigenvalues = np.linalg.eigvalsh(matrix.toarray())
        return float(min(eigenvalues[1], 2 - eigenvalues[-1]))
    solve = partial(eigsh, v0=np.random.default_rng(0).standard_normal(n), return_eigenvectors=False)
    without_zero = LinearOperator(matrix.shape, lambda x: matrix @ x + 2 * x.mean())  # λ_1 moves to 2
    try:
        gap = solve(without_zero, 1, which="SA", tol=0.02, maxiter=60)[0]
    except ArpackNoConvergence:  # a long, thin graph has λ_2 in a crowd. In the inverse it stands out.
        gap = solve(matrix, 2, sigma=-1e-13, tol=1e-4).max()
    if gap > 2 * (1 - matrix.diagonal().max()):  # else, by Gershgorin, 2 - λ_n is no smaller
        gap = min(gap, 2 - solve(matrix, 1, which="LA", tol=1e-3)[0])
    return float(gap)
