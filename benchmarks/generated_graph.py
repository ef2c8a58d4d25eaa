"""Writes a random graph with communities. `python -m benchmarks.generated_graph FOLDER NODES [SHARE]`."""

import sys
from pathlib import Path

import numpy as np

_TOPICS = ("biology", "economics", "physics", "software")
_FEATURES = 48
_EDGES_PER_NODE = 2


def write_graph(folder: Path, size: int, seed: int = 0, same_topic_share: float = 0.75) -> None:
    """Features hint at a node's topic and most edges stay within one, so the best model needs both.

    With a negative share, that many edges lead to the next topic instead, so neighbours tend to differ.
    """
    random = np.random.default_rng(seed)
    topics = np.arange(size) % len(_TOPICS)
    on_topic = np.arange(_FEATURES) % len(_TOPICS) == topics[:, None]
    features = (random.random((size, _FEATURES)) < np.where(on_topic, 0.2, 0.07)).astype(int)
    sources, targets = random.integers(size, size=(2, _EDGES_PER_NODE * size))
    same_topic = (targets - topics[targets] + topics[sources]) % size
    if same_topic_share < 0:
        same_topic = (same_topic + 1) % size
    targets = np.where(random.random(len(sources)) < abs(same_topic_share), same_topic, targets)
    splits = random.choice(["train", "val", "test"], size, p=[0.2, 0.4, 0.4])
    tables = {
        "node": ([f"n{node}", *map(str, features[node]), _TOPICS[topics[node]]] for node in range(size)),
        "link": ([f"n{source}", f"n{target}"] for source, target in zip(sources, targets, strict=True)),
        "split": ([f"n{node}", splits[node]] for node in range(size)),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        with (folder / name).open("w") as file:
            file.writelines("\t".join(row) + "\n" for row in rows)


if __name__ == "__main__":
    write_graph(Path(sys.argv[1]), int(sys.argv[2]), 0, *map(float, sys.argv[3:]))
