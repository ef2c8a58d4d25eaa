"""A graph, and some of its nodes as the inputs of a split."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from cls_core.data.dataset import array_digest
from cls_core.runtime.files import digest
from cls_core.tasks.graph.structure import Contexts, find_contexts, find_roles, normalised

_SPREADING_HOPS = 10
# About a node's intimacy with itself: the restart's 0.15, and what its neighbours send back.
_OWN_INTIMACY = 0.22


@dataclass(eq=False)
class Graph:
    """Nodes, features and edges, with what is derived from them kept for reuse."""

    ids: list[str]
    features: sparse.csr_array
    # Symmetric, of ones, with an empty diagonal.
    adjacency: sparse.csr_array
    # The feature columns' names, if the node table has a header.
    feature_names: list[str] | None = None
    _contexts: Contexts | None = None
    _roles: dict[int, np.ndarray] = field(default_factory=dict)
    _shares: tuple[int, sparse.csr_array] | None = None

    @cached_property
    def fingerprint(self) -> str:
        arrays = [part for m in (self.features, self.adjacency) for part in (m.indptr, m.indices, m.data)]
        return digest([array_digest(array) for array in arrays])

    @cached_property
    def smoothing(self) -> sparse.csr_array:
        """N(A + I)."""
        return normalised(self.adjacency + sparse.eye_array(len(self.ids), format="csr"))

    @cached_property
    def _walk(self) -> sparse.csr_array:
        """Averages each node with its neighbours."""
        linked = self.adjacency + sparse.eye_array(len(self.ids), format="csr")
        return (sparse.diags_array(1 / linked.sum(axis=1)) @ linked).astype(np.float32)

    def spread(self, values: np.ndarray, share: float) -> np.ndarray:
        """Personalised PageRank of one row of values for each node (Gasteiger et al. 2019)."""
        found = values
        for _ in range(_SPREADING_HOPS):
            found = (1 - share) * values + share * (self._walk @ found)
        return found

    def roles(self, rounds: int) -> np.ndarray:
        if rounds not in self._roles:
            self._roles[rounds] = find_roles(self.adjacency, rounds)
        return self._roles[rounds]

    def contexts(self, k: int) -> Contexts:
        """Kept for the largest k so far, and travels with the graph to the workers."""
        if self._contexts is None or self._contexts.nodes.shape[1] < k:
            self._contexts = find_contexts(self.adjacency, k)
        found = self._contexts
        return Contexts(found.nodes[:, :k], found.scores[:, :k], found.hops[:, :k])

    def shares(self, k: int) -> sparse.csr_array:
        """Each row weighs a node and its k most intimate others by their intimacy, and sums to 1."""
        if self._shares is None or self._shares[0] != k:
            contexts, size = self.contexts(k), len(self.ids)
            members = np.column_stack([np.arange(size, dtype=np.int32), contexts.nodes])
            weights = np.column_stack([np.full(size, _OWN_INTIMACY, np.float32), contexts.scores])
            weights /= weights.sum(axis=1, keepdims=True)
            counts = weights > 0
            starts = np.append(0, counts.sum(axis=1).cumsum())
            self._shares = k, sparse.csr_array((weights[counts], members[counts], starts), shape=(size, size))
        return self._shares[1]


@dataclass(frozen=True)
class Nodes:
    """Some of a graph's nodes."""

    graph: Graph
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def fingerprint(self) -> str:
        return digest([self.graph.fingerprint, array_digest(self.indices)])

    def take(self, indices: Sequence[int] | np.ndarray) -> "Nodes":
        return Nodes(self.graph, self.indices[indices])

    def joined(self, other: "Nodes") -> "Nodes":
        return Nodes(self.graph, np.concatenate([self.indices, other.indices]))

    def keys(self) -> list[str]:
        """By id and features, so that a node stays itself in a graph that has grown."""
        features = self.graph.features
        spans = (slice(*features.indptr[node : node + 2]) for node in self.indices)
        return [
            repr([self.graph.ids[node], features.indices[span].tolist(), features.data[span].tolist()])
            for node, span in zip(self.indices, spans, strict=True)
        ]

    def is_blank(self, index: int) -> bool:
        return False

    def describe(self, index: int) -> str:
        return f"node {self.graph.ids[self.indices[index]]}"

    def identify(self, index: int) -> dict[str, Any]:
        return {"id": self.graph.ids[self.indices[index]]}
