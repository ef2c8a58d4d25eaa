"""Compares our graph preprocessing with Graph-BERT's own: `python -m benchmarks.graph_reference FOLDER`.

The folder holds the graph and `reference_preprocessing_k7.json`: `k`, and `wl`, `neighbours` and `hops` by node id.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Figure, report
from cls_core.tasks.graph.reading import read_graph


def compare(folder: Path) -> Iterator[Figure]:
    reference = json.loads((folder / "reference_preprocessing_k7.json").read_bytes())
    graph = read_graph(folder, None).graph
    contexts, roles = graph.contexts(reference["k"]), graph.roles(1).tolist()
    theirs = [reference["wl"][name] for name in graph.ids]
    pairs = set(zip(roles, theirs, strict=True))
    unmatched = 2 * len(pairs) - len(set(roles)) - len(set(theirs))
    yield Figure("Roles without a one-to-one match", unmatched, f"of {len(set(theirs))}", at_most=0)

    errors, wrong_hops = [], []
    for node, name in enumerate(graph.ids):
        places = {graph.ids[other]: place for place, other in enumerate(contexts.nodes[node]) if other >= 0}
        for other, score in reference["neighbours"][name]:
            # A neighbour that we lack must be a near-tie with our last one.
            place = places.get(str(other), -1)
            errors.append(abs(score - contexts.scores[node, place]))
            if place >= 0:
                wrong_hops.append(contexts.hops[node, place] != reference["hops"][name][str(other)])
    yield Figure("Largest error of an intimacy score", max(errors), at_most=1e-3)
    yield Figure("Hops that differ", sum(wrong_hops), f"of {len(wrong_hops):,}", at_most=0)


if __name__ == "__main__":
    report(compare(Path(sys.argv[1])))
