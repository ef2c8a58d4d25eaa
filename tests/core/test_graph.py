from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.csgraph import shortest_path

import cls_core
from cls_core.config.files import load_config
from cls_core.runtime.errors import InputError
from cls_core.scoring.multi_label import MultiLabel
from cls_core.scoring.regression import Regression
from cls_core.scoring.single_label import SingleLabel
from cls_core.tasks.catalogue import prepare_dataset, read_dataset, task_for
from cls_core.tasks.graph import nodes
from cls_core.tasks.graph.structure import MAX_HOPS, find_contexts, find_roles
from cls_core.train import train
from cls_core.training.loop import Trainer
from cls_core.training.self_training import sharpened
from tests.tiny import finish, make_trainer

SIZE = 30
graphs = st.lists(st.tuples(st.integers(0, SIZE - 1), st.integers(0, SIZE - 1)), max_size=60)


def dense(edges, size=SIZE):
    matrix = np.zeros((size, size), np.float32)
    for first, second in edges:
        matrix[first, second] = matrix[second, first] = first != second
    return matrix


def normalised(matrix):
    scale = np.maximum(matrix.sum(axis=1), 1) ** -0.5
    return scale[:, None] * matrix * scale


@given(graphs)
def test_contexts_match_the_dense_inverse(edges):
    matrix = dense(edges)
    exact = 0.15 * np.linalg.inv(np.eye(SIZE) - 0.85 * normalised(matrix))
    distances, found = shortest_path(matrix), find_contexts(sparse.csr_array(matrix), 5)
    for node in range(SIZE):
        members = found.nodes[node][found.nodes[node] >= 0]
        assert len(set(members) - {node}) == min(5, np.isfinite(distances[node]).sum() - 1)
        np.testing.assert_allclose(found.scores[node, : len(members)], exact[node, members], atol=1e-3)
        np.testing.assert_allclose(found.scores[node], np.sort(np.delete(exact[node], node))[::-1][:5], atol=1e-3)
        np.testing.assert_array_equal(found.hops[node, : len(members)], distances[node, members])


@given(graphs, st.integers(0, 3))
def test_roles_are_the_weisfeiler_lehman_partition(edges, rounds):
    matrix, colours = dense(edges), [()] * SIZE
    for _ in range(rounds):
        colours = [(colours[n], tuple(sorted(colours[m] for m in np.flatnonzero(matrix[n])))) for n in range(SIZE)]
    roles = find_roles(sparse.csr_array(matrix), rounds).tolist()
    assert len(set(zip(roles, colours, strict=True))) == len(set(roles)) == len(set(colours))


def test_long_paths_and_large_hubs_get_full_contexts():
    path = find_contexts(sparse.csr_array(dense([(n, n + 1) for n in range(299)], 300)), 40)
    assert (path.nodes >= 0).all() and path.hops.max() == MAX_HOPS
    assert sorted(path.nodes[0]) == list(range(1, 41))
    star = find_contexts(sparse.csr_array(dense([(0, n) for n in range(1, 1500)], 1500)), 3)
    assert (star.nodes >= 0).all() and star.hops[7].tolist() == [1, 2, 2]


def test_contexts_are_found_once_for_the_largest_k(graph_run, monkeypatch):
    asked = []
    monkeypatch.setattr(nodes, "find_contexts", lambda matrix, k: asked.append(k) or find_contexts(matrix, k))
    configs = [load_config(None, {**graph_run, "data.neighbours": k}) for k in (3, 9, 5)]
    dataset = prepare_dataset(read_dataset(configs[0]), configs)
    for config in configs:
        task_for(config).build(config, dataset, np.arange(len(dataset.train))).examples.batch(np.arange(4))
    graph = dataset.train.inputs.graph
    assert asked == [9] and np.array_equal(graph.contexts(3).nodes, find_contexts(graph.adjacency, 3).nodes)


@pytest.mark.parametrize("residual", ["none", "raw", "graph_raw"])
def test_logits_follow_the_definition_and_ignore_padding(graph_run, residual):
    trainer = make_trainer({**graph_run, "model.residual": residual})
    network, graph = trainer.network.eval(), trainer.dataset.train.inputs.graph
    features, contexts = torch.tensor(graph.features.toarray()), graph.contexts(7)
    spread = torch.tensor(normalised(graph.adjacency.toarray() + np.eye(len(features), dtype=np.float32)))
    extra = spread @ features if residual == "graph_raw" else features
    examples = network.encode(nodes.Nodes(graph, np.arange(len(features))))
    padded = int(np.flatnonzero(contexts.nodes[:, -1] < 0)[0])
    logits = network(examples.batch(np.array([0, padded])))
    for node, found in zip((0, padded), logits, strict=True):
        members = [node, *contexts.nodes[node][contexts.nodes[node] >= 0].tolist()]
        states = features[members] @ network.projection.weight + network.projection.bias
        states = states + network.role_embedding.weight[network.role_numbers(graph)[members]]
        states = states + network.hop_embedding.weight[[0, *contexts.hops[node].tolist()][: len(members)]]
        states = network.norm(states + network.rank_embedding.weight[: len(members)])[None]
        for layer in network.layers:
            states = layer(states) + (extra[node] @ network.state_residual.weight if residual != "none" else 0)
        expected = network.head(states[0].mean(dim=0))
        expected = expected + (extra[node] @ network.logit_residual.weight if residual != "none" else 0)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


NODES = "".join(f"{n}\t{n % 2}\t0.5\t{'ab'[n % 2]}\n" for n in range(12)) + "12\t1\t0\t\n"
LINKS = "0\t1\n1\t2\n2\t0\n3\t12\n1\t0\n"


def write(folder, **tables):
    Path(folder).mkdir()
    for name, content in tables.items():
        Path(folder, name.replace("_", ".")).write_text(content)
    return {"task": "graph", "data.path": folder, "train.epochs": 2}


def test_csv_tables_read_as_the_plain_files_do():
    plain = read_dataset(load_config(None, write("plain", node=NODES, link=LINKS)))
    tables = {"nodes_csv": "ID,f1,f2,Label\n" + NODES, "edges_csv": "source,target\n" + LINKS}
    saved = write("csv", **{name: content.replace("\t", ",") for name, content in tables.items()})
    assert read_dataset(load_config(None, saved)).fingerprints == plain.fingerprints
    assert len(plain.train) + len(plain.dev) == 12 and plain.train.inputs.graph.adjacency.nnz == 8


def test_unlabelled_and_isolated_nodes_are_predicted():
    train(overrides=write("graph", node=NODES, link=LINKS))
    predictions = cls_core.load("model").predict("graph")
    assert [prediction["id"] for prediction in predictions] == [str(n) for n in range(13)]
    assert all(0.5 <= prediction["score"] <= 1 for prediction in predictions)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"link": LINKS + "3\t99\n"}, "link, line 6: the node '99' is not in the node table"),
        ({"node": NODES + "3\t1\t1\ta\n"}, "node, line 14: the id '3' is already on line 4"),
        ({"node": NODES + "13\t1\ta\n"}, "node, line 14 has 3 fields"),
        ({"node": NODES + "13\tx\t1\ta\n"}, "node, line 14: the feature 'x'"),
        ({"split": "0\ttrain\n1\ttrian\n"}, "split, line 2: 'trian' is not a split"),
        ({"split": "0\ttrain\n0\ttest\n"}, "split, line 2: the node '0' is in two splits"),
    ],
)
def test_bad_rows_are_named_by_line(changes, message):
    with pytest.raises(InputError, match=message):
        read_dataset(load_config(None, write("graph", **{"node": NODES, "link": LINKS, **changes})))


def test_smoothing_is_personalised_pagerank_of_the_plain_logits(graph_run):
    trained = train(overrides={**graph_run, "model.smoothing": 0.5, "train.self_training": 1})
    model = cls_core.load("model")
    nodes = model.task.as_inputs(model.network, graph_run["data.path"], model.columns)
    smoothed, linked = model.logits(nodes), nodes.graph.adjacency.toarray() + np.eye(len(nodes))
    model.network.uses_context = False
    walk = linked / linked.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(smoothed, np.linalg.solve(2 * np.eye(len(nodes)) - walk, model.logits(nodes)), atol=5e-3)
    dev = read_dataset(trained.config).dev
    assert np.mean(smoothed[dev.inputs.indices].argmax(axis=1) == dev.targets) == trained.metrics["dev"]["accuracy"]


def test_self_training_reads_no_label_outside_train(graph_run):
    weights, settings = [], {"train.self_training": 1, "train.keep_class_shares": True, "model.smoothing": 0.5}
    for shift in (0, 1):
        config = load_config(None, {**graph_run, **settings})
        dataset = read_dataset(config)
        dev, test = (replace(split, targets=(split.targets + shift) % 4) for split in (dataset.dev, dataset.test))
        weights.append(finish(Trainer(config, replace(dataset, dev=dev, test=test))).network.head.weight)
    assert weights[0].equal(weights[1])


def test_an_average_follows_its_definition_in_any_unit_of_the_features(graph_run):
    config = load_config(None, {**graph_run, "model.encoder": "average", "model.reach": 5})
    dataset = read_dataset(config)
    graph, rows = dataset.train.inputs.graph, np.arange(len(dataset.train))
    found = []
    for unit in (1, 1000):
        scaled = nodes.Graph(graph.ids, graph.features * unit, graph.adjacency)
        train_nodes, dev_nodes = (nodes.Nodes(scaled, split.inputs.indices) for split in (dataset.train, dataset.dev))
        splits = {"train": replace(dataset.train, inputs=train_nodes), "dev": replace(dataset.dev, inputs=dev_nodes)}
        trainer = finish(Trainer(config, replace(dataset, **splits)))
        found.append(trainer._outputs(rows)[:, :-1])
    np.testing.assert_allclose(*found, atol=1e-4)

    network, contexts, features = trainer.network, graph.contexts(5), graph.features.toarray()
    features *= 4 / np.sqrt(np.square(features).sum(axis=1).mean())
    for node, logits in zip(dataset.train.inputs.indices, found[1], strict=True):
        mean = np.average(features[[node, *contexts.nodes[node]]], axis=0, weights=[0.22, *contexts.scores[node]])
        hidden = torch.tensor(mean).float() @ network.projection.weight + network.projection.bias
        np.testing.assert_allclose(logits, network.head(hidden.relu()).detach(), atol=1e-4)


@pytest.mark.parametrize("problem", [SingleLabel(list("abc")), MultiLabel(list("abc")), Regression(mean=5, scale=2)])
@given(st.integers(0, 1000))
def test_shifted_targets_come_near_the_shares_of_train(problem, seed):
    random = np.random.default_rng(seed)
    logits = random.normal(size=(300, problem.outputs)) / 2 + [1, 0, -1][: problem.outputs]
    shares = random.dirichlet([20, 20, 20])[: problem.outputs]
    free, shifted = (abs(sharpened(logits, problem, mean).mean(axis=0) - shares).max() for mean in (None, shares))
    assert shifted < free / 3
