"""Reads a graph folder: a node table, an edge table and an optional split table."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from cls_core.config.sections import GraphData
from cls_core.data.dataset import SPLIT_NAMES, Dataset, Split
from cls_core.data.formats.archives import Entry
from cls_core.data.formats.reading import SUFFIXES, read_table
from cls_core.data.formats.table import ReadOptions, Row, Table, column_key
from cls_core.data.label_forms import infer_kind
from cls_core.data.labels import learn_problem, unseen_notes
from cls_core.data.splitting import hold_out
from cls_core.runtime.errors import InputError, first_line, listing
from cls_core.runtime.values import is_empty, is_number
from cls_core.scoring.problem import Problem
from cls_core.scoring.spelling import Place, label_key
from cls_core.tasks.graph.nodes import Graph, Nodes

_FILE_NAMES = {"node": ("node", "nodes"), "link": ("link", "links", "edge", "edges"), "split": ("split", "splits")}
_ID_NAMES = ("id", "node", "node_id")
_LABEL_NAMES = ("label", "labels", "class", "category", "target", "y")
_END_NAMES = (("source", "src", "from", "u"), ("target", "dst", "to", "v"))
_HEADER_NAMES = frozenset({*_ID_NAMES, *_LABEL_NAMES, *_END_NAMES[0], *_END_NAMES[1], "split"})
_BLOCK_CELLS = 1_000_000


def _open(folder: Path, kind: str, encoding: str | None) -> Table | None:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. A graph is a folder with the files node and link.")
    names = _FILE_NAMES[kind]
    found = sorted(p for p in folder.iterdir() if p.stem.lower() in names and p.suffix.lower() in ("", *SUFFIXES))
    if len(found) > 1:
        raise InputError(f"{folder} has {listing([path.name for path in found])}. Keep one {kind} table.")
    if not found and kind != "split":
        raise InputError(f"{folder} has no {kind} table. Add a file named {names[0]} or {names[-1]}.csv.")
    options = ReadOptions(encoding, known_names=_HEADER_NAMES, numeric_rows=True, known_labels=frozenset())
    return read_table(Entry.at(found[0]), options, ExitStack()) if found else None


def _rows(table: Table) -> Iterator[Row]:
    return (row for row in table.rows if not all(map(is_empty, row[1])))


def _column(table: Table, names: Sequence[str], default: int | None) -> int | None:
    keys = [column_key(name) for name in table.names or []]
    return next((keys.index(name) for name in names if name in keys), default)


def _feature_block(table: Table, rows: list[Row], columns: list[int]) -> sparse.csr_array:
    cells = [[row[column] for column in columns] for _, row in rows]
    try:
        values = np.array(cells, dtype=np.float32)
    except (ValueError, TypeError):
        values = np.array(
            [[str(c).replace(",", ".") if is_number(c) else "nan" for c in row] for row in cells], np.float32
        )
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise InputError(
            f"{table.place(rows[row][0])}: the feature {cells[row][column]!r} in column {columns[column]} is not a "
            "number. A row is an id, numbers, and a label (which may be empty)."
        )
    return sparse.csr_array(values)


@dataclass(frozen=True)
class GraphFiles:
    """A graph as it was read, with each node's line and raw label."""

    graph: Graph
    nodes: Table
    lines: list[int]
    label_cells: list[Any]
    # The nodes that the split table gives to each split; None without that table.
    splits: dict[str, np.ndarray] | None

    def labelled(self, indices: np.ndarray | None = None) -> np.ndarray:
        chosen = range(len(self.lines)) if indices is None else indices
        return np.array([index for index in chosen if not is_empty(self.label_cells[index])], dtype=np.int64)

    def cells(self, indices: np.ndarray) -> tuple[list[Any], Place]:
        return [self.label_cells[index] for index in indices], lambda row: self.nodes.place(self.lines[indices[row]])

    def split(self, indices: np.ndarray, problem: Problem) -> Split:
        return Split(Nodes(self.graph, indices), problem.encode(*self.cells(indices)), indices)


def _index_of(cell: Any, index: dict[str, int], table: Table, number: int) -> int:
    found = index.get(cell) if isinstance(cell, str) and cell in index else index.get(label_key(cell))
    if found is None:
        raise InputError(
            f"{table.place(number)}: the node {cell!r} is not in the node table. Add it, or remove the row."
        )
    return found


def _read_edges(table: Table, index: dict[str, int]) -> sparse.csr_array:
    if table.width < 2 or (table.width > 2 and table.names is None):
        raise InputError(
            f"{table.source} has {table.width} column(s). Give two node ids a row, divided by a tab or comma."
        )
    columns = [_column(table, names, default) or 0 for default, names in enumerate(_END_NAMES)]
    ends = array("i", (_index_of(cells[c], index, table, number) for number, cells in _rows(table) for c in columns))
    return _adjacency(np.frombuffer(ends, dtype=np.int32).reshape(-1, 2), len(index))


def _adjacency(pairs: np.ndarray, size: int) -> sparse.csr_array:
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    directed = sparse.csr_array((np.ones(len(pairs), np.float32), tuple(pairs.T)), shape=(size, size))
    adjacency = directed + directed.T
    adjacency.data[:] = 1
    return adjacency.sorted_indices()


def _read_splits(table: Table, index: dict[str, int]) -> dict[str, np.ndarray]:
    if table.width != 2:
        raise InputError(f"{table.source} has {table.width} column(s). Give a node id and train, val or test a row.")
    split_of_word = {word: split for split, words in SPLIT_NAMES.items() for word in words}
    id_column = _column(table, _ID_NAMES, 0) or 0
    assigned: dict[int, str] = {}
    for number, cells in _rows(table):
        node, word = _index_of(cells[id_column], index, table, number), column_key(cells[1 - id_column])
        if word not in split_of_word:
            raise InputError(f"{table.place(number)}: {word!r} is not a split. Write train, val or test.")
        if assigned.setdefault(node, split_of_word[word]) != split_of_word[word]:
            raise InputError(f"{table.place(number)}: the node {cells[id_column]!r} is in two splits. Keep one.")
    return {
        split: np.array(sorted(n for n, s in assigned.items() if s == split), dtype=np.int64) for split in SPLIT_NAMES
    }


def read_graph(folder: Path, encoding: str | None, feature_count: int | None = None) -> GraphFiles:
    """`feature_count` is what a trained model expects, which tells whether the table has labels."""
    table, edges, splits = (_open(folder, kind, encoding) for kind in _FILE_NAMES)
    assert table is not None and edges is not None
    id_column = _column(table, _ID_NAMES, 0) or 0
    label_column = _column(table, _LABEL_NAMES, None if table.width - 1 == feature_count else table.width - 1)
    columns = [column for column in range(table.width) if column not in (id_column, label_column)]
    if not columns or feature_count not in (None, len(columns)):
        raise InputError(
            f"{table.source} has {len(columns)} feature column(s), and it needs {feature_count or 'at least 1'}. "
            "A row is an id, the features and a label."
        )
    index: dict[str, int] = {}
    lines: list[int] = []
    label_cells, blocks, rows = [], [], _rows(table)
    while block := list(islice(rows, max(1, _BLOCK_CELLS // table.width))):
        for number, cells in block:
            if is_empty(cells[id_column]):
                raise InputError(f"{table.place(number)}: the node has no id. Give it one.")
            if (first := index.setdefault(label_key(cells[id_column]), len(lines))) != len(lines):
                raise InputError(
                    f"{table.place(number)}: the id {cells[id_column]!r} is already on {table.unit} {lines[first]}. "
                    "Give each node one row."
                )
            lines.append(number)
            label_cells.append(None if label_column is None else cells[label_column])
        blocks.append(_feature_block(table, block, columns))
    if not blocks:
        raise InputError(f"{table.source} has no nodes. Add a row for each.")
    names = table.names and [column_key(table.names[column]) for column in columns]
    graph = Graph(list(index), sparse.vstack(blocks, format="csr"), _read_edges(edges, index), names)
    return GraphFiles(graph, table, lines, label_cells, _read_splits(splits, index) if splits else None)


def graph_from_records(records: Any, feature_count: int) -> Graph:
    """Each record is a node's `id`, its `features` and the ids of its `neighbours`."""
    try:
        index = {label_key(record["id"]): number for number, record in enumerate(records)}
        features = np.array([record["features"] for record in records], np.float32).reshape(len(index), feature_count)
        pairs = [(node, index[label_key(end)]) for node, record in enumerate(records) for end in record["neighbours"]]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"A graph model predicts on a graph folder, or on nodes that each have their own id, {feature_count} "
            f"features and a list of neighbours that are among the nodes ({type(error).__name__}: {first_line(error)})."
        ) from None
    if not np.isfinite(features).all():
        raise InputError(f"The node {list(index)[np.argwhere(~np.isfinite(features))[0, 0]]!r} lacks a feature.")
    adjacency = _adjacency(np.array(pairs, np.int32).reshape(-1, 2), len(index))
    return Graph(list(index), sparse.csr_array(features), adjacency)


def read_graph_dataset(data: GraphData) -> Dataset:
    if not data.path:
        raise InputError("There is no data. Give --data FOLDER, or set data.path to a folder with node and link.")
    files = read_graph(Path(data.path), data.encoding)
    graph, source = files.graph, files.nodes.source
    notes = [
        f"Graph: {len(graph.ids):,} nodes, {graph.adjacency.nnz // 2:,} edges, {graph.features.shape[1]:,} features."
    ]
    asked = files.splits or {"train": files.labelled()}
    nodes = {name: files.labelled(indices) for name, indices in asked.items()}
    for name, indices in asked.items():
        if unlabelled := [files.lines[index] for index in np.setdiff1d(indices, nodes[name])]:
            notes.append(
                f"{source}: skipped {len(unlabelled):,} {name} node(s) with no label (line {listing(unlabelled)})."
            )
    if not len(nodes["train"]):
        raise InputError(f"{source} has no labelled training node. Add labels, or mark some nodes as train.")
    cells, place = files.cells(nodes["train"])
    problem = learn_problem(cells, data.problem or infer_kind(cells, source), source, place)
    splits = {}
    for name, indices in nodes.items():
        if len(indices):
            problem = problem.meeting(files.cells(indices)[0])
            splits[name] = files.split(indices, problem)
    held_out = "dev" not in splits
    if held_out:
        whole = splits["train"]
        train, dev = hold_out(whole, problem, data.dev_fraction, source)
        splits.update(train=whole.take(train), dev=whole.take(dev))
        notes.append(f"There are no val nodes, so {len(dev):,} of the {len(whole):,} training nodes are held out.")
    dataset = Dataset(splits["train"], splits["dev"], splits.get("test"), problem, dev_is_held_out=held_out)
    return dataset.with_notes(notes + unseen_notes(problem, splits))
