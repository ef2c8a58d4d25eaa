"""What a node's position in the graph contributes: its most intimate nodes, their hops, and its role."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

_RESTART = 0.15
# A node passes its residual on only while that is above this much times the root of its degree, which
# bounds the work per source node whatever the graph's size.
_TOLERANCE = 2e-4
# Neighbours with residuals of their own send most of it back, so this share counts where it lies.
_SETTLES = 0.7
_BLOCK_NODES = 256
MAX_HOPS = 16


def normalised(adjacency: sparse.csr_array) -> sparse.csr_array:
    """D^-1/2 M D^-1/2. An isolated node's row stays empty."""
    scale = sparse.diags_array(np.maximum(adjacency.sum(axis=1), 1) ** -0.5)
    return (scale @ adjacency @ scale).astype(np.float32).tocsr()


@dataclass(frozen=True)
class Contexts:
    """For each node, its k most intimate others, closest first. Missing places have the node -1."""

    nodes: np.ndarray
    scores: np.ndarray
    hops: np.ndarray


def _rows(matrix: sparse.csr_array) -> np.ndarray:
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def _only(matrix: sparse.csr_array, keep: np.ndarray) -> sparse.csr_array:
    kept = np.flatnonzero(keep)
    starts = np.searchsorted(kept, matrix.indptr).astype(matrix.indptr.dtype)
    return sparse.csr_array((matrix.data[kept], matrix.indices[kept], starts), shape=matrix.shape)


def _in_order(matrix: sparse.csr_array) -> sparse.csr_array:
    """SciPy adds sorted rows by merging them, and others through a buffer as long as the graph."""
    matrix.sort_indices()
    return matrix


def _push(
    start: sparse.csr_array, step: sparse.csr_array, limits: np.ndarray
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Forward push (Andersen, Chung and Lang 2006) from several sources at once.

    Returns rows of 0.15 (I - 0.85 N(A))^-1, and which nodes passed something on.
    """
    passed, residual = start, _in_order(start @ step)
    while (is_large := residual.data > limits[residual.indices]).any():
        moving = _only(residual, is_large)
        passed = passed + moving
        residual.data[is_large] = 0
        residual = residual + _in_order(moving @ step)
    return _RESTART * passed + _SETTLES * residual, passed


def _top(scores: sparse.csr_array, sources: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, values = (np.full((len(sources), k), -1, dtype=np.int32), np.zeros((len(sources), k), dtype=np.float32))
    for row, source in enumerate(sources):
        span = slice(*scores.indptr[row : row + 2])
        others, found = scores.indices[span], scores.data[span]
        cut = np.partition(found, -k - 1)[-k - 1] if len(found) > k else 0
        near = np.flatnonzero((found >= cut) & (others != source))
        # Ties go to the lower index, so a smaller k gives a prefix of a larger one.
        best = near[np.lexsort((others[near], -found[near]))[:k]]
        nodes[row, : len(best)], values[row, : len(best)] = others[best], found[best]
    return nodes, values


def _hops(
    start: sparse.csr_array, passed: sparse.csr_array, adjacency: sparse.csr_array, nodes: np.ndarray
) -> np.ndarray:
    """Breadth-first search through the nodes that passed something on, so that it stays local too."""
    hops = np.where(nodes >= 0, MAX_HOPS, 0).astype(np.int8)
    frontier, unvisited = start, passed.astype(bool).astype(np.float32) - start
    for hop in range(1, MAX_HOPS):
        rows, places = np.nonzero(hops == MAX_HOPS)
        if not len(rows):
            break
        reached = frontier @ adjacency
        is_found = np.asarray(reached[rows, nodes[rows, places]]).ravel() > 0
        hops[rows[is_found], places[is_found]] = hop
        still_searching = (hops == MAX_HOPS).any(axis=1)
        reached = _only(reached, still_searching[_rows(reached)])
        reached.data[:] = 1
        frontier = reached.multiply(unvisited).tocsr()
        unvisited = unvisited - frontier
    return hops


def _by_distance(adjacency: sparse.csr_array, source: int) -> Iterator[tuple[int, int]]:
    """The other nodes of the source's component with their hops, nearest first."""
    seen, queue = {source}, deque([(source, 0)])
    while queue:
        node, hop = queue.popleft()
        for other in map(int, adjacency.indices[slice(*adjacency.indptr[node : node + 2])]):
            if other not in seen:
                seen.add(other)
                queue.append((other, hop + 1))
                yield other, min(hop + 1, MAX_HOPS)


def _fill_up(contexts: Contexts, adjacency: sparse.csr_array) -> None:
    """Along a path or behind a hub, scores fade below the tolerance before k nodes are found."""
    for source in np.flatnonzero(contexts.nodes[:, -1] < 0).tolist():
        nodes, hops = contexts.nodes[source], contexts.hops[source]
        found = set(nodes[nodes >= 0].tolist())
        nearest = (pair for pair in _by_distance(adjacency, source) if pair[0] not in found)
        for place, pair in zip(range(len(found), len(nodes)), nearest, strict=False):
            nodes[place], hops[place] = pair


def find_contexts(adjacency: sparse.csr_array, k: int) -> Contexts:
    size = adjacency.shape[0]
    step = (1 - _RESTART) * normalised(adjacency)
    limits = (_TOLERANCE * np.sqrt(np.maximum(adjacency.sum(axis=1), 1))).astype(np.float32)
    parts = []
    for first in range(0, size, _BLOCK_NODES):
        sources = np.arange(first, min(first + _BLOCK_NODES, size), dtype=np.int32)
        rows = np.arange(len(sources) + 1, dtype=np.int32)
        start = sparse.csr_array((np.ones(len(sources), np.float32), sources, rows), shape=(len(sources), size))
        scores, passed = _push(start, step, limits)
        nodes, values = _top(scores, sources, k)
        parts.append((nodes, values, _hops(start, passed, adjacency, nodes)))
    contexts = Contexts(*map(np.concatenate, zip(*parts, strict=True)))
    _fill_up(contexts, adjacency)
    return contexts


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def find_roles(adjacency: sparse.csr_array, rounds: int) -> np.ndarray:
    """Weisfeiler-Lehman colours as 64-bit hashes, so that a role has the same name in every graph."""
    roles = np.zeros(adjacency.shape[0], dtype=np.uint64)
    for _ in range(rounds):
        # A sum that wraps around hashes the neighbours' colours regardless of their order.
        running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(_mix(roles)[adjacency.indices])])
        roles = _mix(_mix(~roles) + np.diff(running[adjacency.indptr]))
    return roles.view(np.int64)
