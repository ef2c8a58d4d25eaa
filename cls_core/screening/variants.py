"""Scores frozen encoders: one pass over a sample of the rows, then every way to pool it, by leave-one-out."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cls_core.config.schema import RunConfig, TextConfig
from cls_core.data.dataset import Dataset
from cls_core.data.splitting import Partition, sample_rows
from cls_core.data.texts import Texts
from cls_core.runtime.device import Runtime
from cls_core.tasks.interface import Batch
from cls_core.tasks.text.backbone import load_backbone
from cls_core.tasks.text.model import TextNetwork
from cls_core.tasks.text.pooling import make_pooling
from cls_core.tasks.text.task import TextTask
from cls_core.training.frozen import Cache, WatchedExamples
from cls_core.training.inference import infer
from cls_core.training.kernel_ridge import LEAVE_OUT_ROWS, leave_out
from cls_core.training.loss import Loss
from cls_core.training.record import Variant

# The settings that make a config a frozen encoder under a kernel head.
FROZEN = {"train.freeze": "all", "model.head": "kernel", "adversarial.method": "none"}
# Whichever of the two poolings an encoder was trained with, it is among them.
_CHOICES: dict[str, list[Any]] = {"model.pooling": ["mean", "cls"], "model.pool_layers": ["top", "thirds", [-1]]}
# A longer length is tried where the config's own cuts more than this share of the texts.
_CUT_SHARE = 0.25
# About half a minute of a base-sized encoder on one core.
_SAMPLE_CHARACTERS, _CHARACTERS_PER_TOKEN = 160_000, 4
_FEWEST_SAMPLE_ROWS = 200


def screen_rows(dataset: Dataset, config: RunConfig) -> np.ndarray:
    """The known rows that every encoder is screened on: a sample of those that the config trains on."""
    assert isinstance(config, TextConfig)
    pool = dataset.known.take(Partition.of(dataset, config.data.fold_dev).trained)
    rows = sample_rows(pool, dataset.problem, LEAVE_OUT_ROWS)
    # Bytes, since a token is about as many of them in any script.
    longest = 2 * config.data.max_len * _CHARACTERS_PER_TOKEN
    size = sum(min(len(pool.inputs.describe(row).encode()), longest) for row in rows.tolist()) / len(rows)
    count = max(_FEWEST_SAMPLE_ROWS, int(_SAMPLE_CHARACTERS / max(size, 1)))
    return rows if count >= len(rows) else sample_rows(pool, dataset.problem, count)


def _lengths(config: TextConfig, sample: Dataset, pinned: dict[str, Any]) -> list[int]:
    longer = config.replace({"data.max_len": 2 * config.data.max_len})
    if "data.max_len" in pinned or config.data.truncation == "chunks":
        return [config.data.max_len]
    is_cut = TextTask().token_counts(longer, sample) > config.data.max_len
    return [config.data.max_len, *([longer.data.max_len] if is_cut.mean() > _CUT_SHARE else [])]


def _screen_length(
    config: TextConfig, sample: Dataset, pinned: dict[str, Any], runtime: Runtime, on_batch: Callable[[], None]
) -> list[tuple[Variant, Tensor]]:
    """Each variant with its features."""
    backbone, problem = load_backbone(config.model), sample.problem
    choices = {key: [pinned[key]] if key in pinned else values for key, values in _CHOICES.items()}
    # Dense layers are left to the trials, since they follow one layer alone.
    choices["model.pooling"] = [
        backbone.pooling(config.replace({"model.pooling": name}).model) for name in choices["model.pooling"]
    ]
    layer_sets: dict[tuple[int, ...], Any] = {}
    for asked in choices["model.pool_layers"]:
        layer_sets.setdefault(tuple(backbone.kept_layers(config.replace({"model.pool_layers": asked}).model)[1]), asked)
    pooled = sorted(set().union(*layer_sets))
    setup = TextTask().build(config.replace({"model.pool_layers": pooled}), sample, np.arange(len(sample.train)))
    network, size = setup.network.to(runtime.device), backbone.architecture.hidden_size
    assert isinstance(network, TextNetwork)
    poolings = [
        network.pooling if name == config.model.pooling else make_pooling(name, size, len(pooled))
        for name in choices["model.pooling"]
    ]

    def every_feature(batch: Batch) -> Tensor:
        states = network.token_states(batch)
        return torch.stack([network.pooled(states, batch, pooling) for pooling in poolings], dim=1)

    started = time.perf_counter()
    found = infer(network, WatchedExamples(setup.examples, on_batch), runtime, None, every_feature)
    seconds = (time.perf_counter() - started) / len(found)
    vectors = torch.from_numpy(found).unflatten(2, (len(pooled), size))
    texts = setup.rows.inputs
    assert isinstance(texts, Texts)
    attributes = None if texts.attributes is None else torch.from_numpy(texts.attributes)

    def scored(pooling: str, layers: tuple[int, ...], with_names: bool) -> tuple[Variant, Tensor]:
        on_batch()
        features = vectors[:, choices["model.pooling"].index(pooling), list(map(pooled.index, layers))].flatten(1)
        features = network.with_attributes(features, attributes)
        rows = setup.rows.take(np.arange(min(len(setup.rows), 2 * LEAVE_OUT_ROWS) if with_names else len(sample.train)))
        loss = Loss(problem, rows, config.train, runtime.device)
        left_out = leave_out(
            features[: len(rows)], replace(network.layout, parts=len(layers)), rows, len(sample.train), loss
        )
        calibration = problem.calibrate(left_out.logits, left_out.targets, config.train)
        outcomes = problem.judge(left_out.logits, left_out.targets, calibration, config.train.metric)
        settings = {"model.pooling": pooling, "model.pool_layers": layer_sets[layers]}
        settings.update({"data.max_len": config.data.max_len, "data.label_names": with_names})
        metrics = problem.score(outcomes, left_out.targets)
        return Variant(settings, metrics, float(outcomes.brier_scores.mean()), seconds), features

    has_names = len(setup.rows) > len(sample.train)
    with_names = has_names and pinned.get("data.label_names", True)
    # An encoder that was trained to pool its first token does so in its last layer only.
    pairs = [(pooling, layers) for pooling in choices["model.pooling"] for layers in layer_sets]
    pairs = [(pooling, layers) for pooling, layers in pairs if pooling != "cls" or len(layers) == 1] or pairs
    results = {pair: scored(*pair, with_names) for pair in pairs}
    best = max(results, key=lambda choice: results[choice][0].smooth)
    tries_without = with_names and "data.label_names" not in pinned
    return [*results.values(), *([scored(*best, with_names=False)] if tries_without else [])]


def screen_encoder(
    config: RunConfig, sample: Dataset, pinned: dict[str, Any], cache: Cache, on_batch: Callable[[], None]
) -> list[Variant]:
    """Best first. The best one's features go into the cache, so that training it takes no second pass.

    `pinned` holds the settings that the user fixed, which are not varied.
    """
    assert isinstance(config, TextConfig)
    runtime = Runtime.choose(config.train.device, config.train.precision, config.train.threads)
    config = config.replace({"train.precision": runtime.precision, "train.device": str(runtime.device)})
    found = []
    with runtime.active():
        runtime.seed(config.train.seed)
        for length in _lengths(config, sample, pinned):
            found += _screen_length(config.replace({"data.max_len": length}), sample, pinned, runtime, on_batch)
    found.sort(key=lambda result: -result[0].smooth)
    best, features = found[0]
    if best.settings["model.pooling"] != "pooler":
        key = TextTask().features_key(config.replace(best.settings), sample)
        cache.get(key, lambda: {"features": features.contiguous()})
    return [variant for variant, _ in found]
