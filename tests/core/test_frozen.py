"""Frozen layers, the kernel head and the screen."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.kernel_ridge import KernelRidge

import cls_core
from cls_core.config.files import load_config
from cls_core.config.sections import Train
from cls_core.data.dataset import Split
from cls_core.data.texts import Texts
from cls_core.scoring.regression import Regression
from cls_core.screening.variants import FROZEN, screen_encoder, screen_rows
from cls_core.tasks.catalogue import read_dataset
from cls_core.tasks.heads import FeatureLayout, KernelHead
from cls_core.tasks.text.model import TextNetwork
from cls_core.train import train
from cls_core.training import frozen, kernel_ridge
from cls_core.training.frozen import Cache
from cls_core.training.loop import Trainer
from cls_core.training.loss import Loss
from tests.tiny import FAMILIES, finish, make_trainer, write_texts


def random_rows(random, count, times=None):
    features = torch.from_numpy(random.normal(size=(count, 6))).float()
    targets = features[:, 0].numpy() + random.normal(0, 0.3, count)
    groups, weights = random.integers(count, size=count), random.uniform(0.5, 2, count)
    split = Split(Texts(([""] * count,)), targets, groups, weights, times)
    return features, split, Loss(Regression(), split, Train(), torch.device("cpu"))


def reference_fit(features, split, ridge, seen, scored):
    """scikit-learn's kernel ridge. Between unit vectors, exp(1.5 (cos - 1)) is its RBF kernel with gamma 0.75."""
    directions = KernelHead.around(features, FeatureLayout(2)).directions(features).double().numpy()
    weights = split.weights / split.weights.mean()
    mean = np.average(split.targets, weights=weights)
    model = KernelRidge(ridge, kernel="rbf", gamma=0.75).fit(
        directions[seen], split.targets[seen] - mean, weights[seen]
    )
    return model.predict(directions[scored]) + mean


@given(st.integers(0, 1000).map(np.random.default_rng))
def test_leaving_out_in_closed_form_equals_refitting_without_each_group(random):
    features, split, loss = random_rows(random, 8)
    found = kernel_ridge.leave_out(features, FeatureLayout(2), split, len(split), loss)
    given = kernel_ridge.leave_out(features, FeatureLayout(2), split, len(split), loss, found.ridge)
    assert given.logits == pytest.approx(found.logits, abs=1e-3)
    for row, group in enumerate(split.groups if len(set(split.groups)) > 1 else []):
        expected = reference_fit(features, split, found.ridge, split.groups != group, [row])
        assert found.logits[row] == pytest.approx(expected, abs=1e-3)


def test_with_times_only_the_latest_rows_are_scored_and_only_from_earlier_ones():
    features, split, loss = random_rows(np.random.default_rng(0), 40, times=np.arange(40.0))
    found, latest = kernel_ridge.leave_out(features, FeatureLayout(2), split, 40, loss), np.arange(32, 40)
    seen = ~np.isin(split.groups, split.groups[latest])
    assert found.logits[:, 0] == pytest.approx(reference_fit(features, split, found.ridge, seen, latest), abs=1e-3)


@pytest.mark.parametrize(("most_exact", "tolerance"), [(1000, 1e-3), (100, 0.15)])
def test_the_head_is_kernel_ridge_regression(most_exact, tolerance, monkeypatch):
    monkeypatch.setattr(kernel_ridge, "_MAX_EXACT_ROWS", most_exact)
    monkeypatch.setattr(kernel_ridge, "_SAMPLED_ANCHORS", 100)
    features, split, loss = random_rows(np.random.default_rng(0), 300)
    head = kernel_ridge.fit_kernel_head(features.__getitem__, FeatureLayout(2), split, loss, 1.0)
    expected = reference_fit(features, split, 1.0, slice(None), slice(None))
    assert len(head.anchors) == min(most_exact, 300)
    assert np.abs(head(features)[:, 0].numpy() - expected).mean() < tolerance


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("changes", [{}, {"data.truncation": "chunks", "data.max_len": 8}])
def test_kept_states_train_as_the_plain_path_and_frozen_weights_stay(text_run, encoder, family, changes):
    settings = {**text_run, "model.name": encoder(family), "train.freeze": 0.5, **changes}
    settings.update({"model.dropout": 0, "model.encoder_dropout": 0, "model.head_init": "random"})
    fast, plain = (make_trainer({**settings, "train.fast": fast}) for fast in (True, False))
    before = {name: weight.clone() for name, weight in fast.network.state_dict().items()}
    assert "frozen_states" in fast.batch(np.arange(3)) and "frozen_states" not in plain.batch(np.arange(3))
    np.testing.assert_allclose(finish(fast)._best_outputs[:, :-1], finish(plain)._best_outputs[:, :-1], atol=2e-3)
    changed = {name for name, weight in fast.final_weights().items() if not torch.equal(weight, before[name])}
    assert any(".1." in name for name in changed) and not [n for n in changed if ".0." in n or "embeddings" in n]


@pytest.mark.parametrize("freeze", [1, "all"])
def test_a_cache_spares_the_frozen_pass_and_changes_no_result(text_run, freeze, monkeypatch):
    config = load_config(None, {**text_run, "train.freeze": freeze, "model.head": "kernel"})
    dataset, cache = read_dataset(config), Cache(Path("cache"))
    alone, first = finish(Trainer(config, dataset)), finish(Trainer(config, dataset, cache=cache))
    monkeypatch.setattr(TextNetwork, "features" if freeze == "all" else "frozen_states", None)
    second = finish(Trainer(config, dataset, cache=cache))
    assert alone.history == first.history == second.history


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(frozen, "MAX_CACHE_BYTES", 10_000)
    for key in "abcde":
        Cache(Path("cache")).get(key, lambda: {"values": torch.zeros(1000)})
    assert len(list(Path("cache").glob("*.safetensors"))) == 2 and Path("cache/e.safetensors").exists()


@pytest.mark.parametrize("kind", ["single_label", "pair", "multi_label", "regression"])
@pytest.mark.parametrize(("freeze", "head"), [("all", "kernel"), ("all", "linear"), (1, "kernel")])
def test_a_fitted_head_is_saved_as_it_was_scored(text_run, texts, kind, freeze, head):
    settings = {"train.freeze": freeze, "model.head": head, "model.pool_layers": "top", "data.label_names": True}
    trained = train(data=texts(kind), overrides={**text_run, **settings})
    scores = cls_core.load("model").evaluate(next(texts(kind).glob("dev.*")))
    assert scores.metrics == pytest.approx(trained.metrics["dev"], rel=1e-3)


def test_the_screen_scores_every_variant_in_one_pass_for_each_length(text_run, encoder, monkeypatch):
    config = load_config(None, {**text_run, **FROZEN, "model.name": encoder("bert", 12), "data.max_len": 8})
    whole, cache = read_dataset(config), Cache(Path("cache"))
    sample = whole.only(screen_rows(whole, config.replace({"data.fold_dev": True})))
    passes, token_states = [], TextNetwork.token_states
    monkeypatch.setattr(
        TextNetwork, "token_states", lambda *a: passes.append(len(a[1]["token_index"])) or token_states(*a)
    )
    variants = screen_encoder(config, sample, {}, cache, lambda: None)
    assert len(variants) == 2 * (3 + 1 + 1) and sum(passes) == 2 * (78 + 3)
    assert variants[0].smooth == max(variant.smooth for variant in variants)
    assert variants[0].settings["data.max_len"] == 16

    best = finish(Trainer(config.replace(variants[0].settings), sample, cache=cache))
    again = finish(Trainer(config.replace(variants[0].settings), sample))
    assert sum(passes) == 3 * (78 + 3)
    torch.testing.assert_close(best.final_weights(), again.final_weights(), atol=1e-2, rtol=1e-3)


def test_a_short_run_computes_only_the_frozen_states_that_it_meets(text_run, monkeypatch):
    monkeypatch.setattr(frozen, "_MOST_ROWS_IN_ONE_BLOCK", 16)
    monkeypatch.setattr(frozen, "_BLOCK_ROWS", 16)
    config = load_config(None, {**text_run, "train.freeze": 1, "model.head_init": "random"})
    dataset, cache = read_dataset(config), Cache(Path("cache"))
    finish(Trainer(config.replace({"train.stop_step": 1}), dataset, cache=cache))
    # One block for the step's rows, and two for dev's.
    assert len(list(Path("cache").glob("*.safetensors"))) == 3
    cached, fresh = finish(Trainer(config, dataset, cache=cache)), finish(Trainer(config, dataset))
    torch.testing.assert_close(cached.final_weights(), fresh.final_weights(), atol=0, rtol=0)


def test_repeated_texts_do_not_flatter_the_screen(text_run):
    random = np.random.default_rng(0)
    rows = [(" ".join(random.choice(["a", "the", "one", "of", "new", "is", "red"], 9)), n % 2) for n in range(60)]
    Path("noise.csv").write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows * 3))
    config = load_config(None, {**text_run, **FROZEN}, "noise.csv")
    sample = (whole := read_dataset(config)).only(screen_rows(whole, config.replace({"data.fold_dev": True})))
    assert screen_encoder(config, sample, {}, Cache(), lambda: None)[0].metrics["accuracy"] < 0.75


def test_an_encoders_own_prefix_is_used_and_saved(text_run):
    prompts = {"prompts": {"query": "the new "}, "default_prompt_name": "query"}
    (shutil.copytree(text_run["model.name"], Path("prompted")) / "config_sentence_transformers.json").write_text(
        json.dumps(prompts)
    )
    own = train(overrides={**text_run, "model.name": "./prompted"}, out="own")
    asked, none = (
        train(overrides={**text_run, "model.prefix": prefix}, out=f"m{prefix}") for prefix in ("the new", "")
    )
    assert own.metrics["test"] == asked.metrics["test"] != none.metrics["test"]


def test_a_training_goes_on_from_a_saved_model_and_adds_a_class(text_run):
    first = train(overrides={**text_run, "model.layers": [1], "model.pooling": "attention"}, out="first")
    data = write_texts(Path("data"))
    (data / "train.csv").write_text((data / "train.csv").read_text() + "never seen,another\n")
    trainer = make_trainer({**text_run, "model.name": "./first", "model.pooling": "attention", "data.path": "data"})
    expected = cls_core.load(first.folder).logits(trainer.dataset.dev.inputs)
    assert trainer.problem.names[0] == "another"
    np.testing.assert_allclose(trainer._outputs(trainer.dataset.dev_rows)[:, :-1][:, 1:], expected, atol=1e-4)


def test_a_further_loss_term_is_trained_on(text_run):
    config = load_config(None, {**text_run, "train.head_lr": 0.05, "train.epochs": 5})
    dataset = read_dataset(config)
    without_dev = replace(dataset, dev=dataset.dev.take(np.empty(0, int)))
    plain = finish(Trainer(config, without_dev))
    shy = finish(Trainer(config, without_dev, terms=[lambda _features, logits, _batch: logits.square().sum(dim=1)]))
    assert (
        not shy.best.metrics
        and np.abs(shy._outputs(np.arange(9))[:, :-1]).mean() < np.abs(plain._outputs(np.arange(9))[:, :-1]).mean() / 2
    )
