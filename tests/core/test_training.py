import errno
import json
import shutil
from contextlib import suppress
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import torch
from filelock import FileLock

from cls_core.config.files import flatten, load_config
from cls_core.config.sections import Train
from cls_core.config.yaml_text import read_yaml
from cls_core.data.dataset import Split
from cls_core.data.texts import Texts
from cls_core.runtime import files
from cls_core.runtime.device import Runtime, mention_unusable_gpu
from cls_core.runtime.errors import Diverged, InputError, OutOfMemory
from cls_core.scoring.single_label import SingleLabel
from cls_core.train import train
from cls_core.training.loop import Trainer
from cls_core.training.loss import Loss
from cls_core.training.optimizer import clip_gradients, rate_factor
from cls_core.training.probe import fit_linear_head
from cls_core.training.record import Evaluation, Goal
from tests.tiny import FAMILIES, ROOT, command, finish, make_trainer


@pytest.mark.parametrize("family", FAMILIES)
def test_rates_fall_by_layer_and_vectors_do_not_decay(text_run, encoder, family):
    rates = {"train.lr": 1.0, "train.head_lr": 7.0, "train.layer_decay": 0.5}
    trainer = make_trainer({**text_run, **rates, "model.name": encoder(family), "model.pooling": "attention"})
    groups = {id(p): group for group in trainer.updater.optimizer.param_groups for p in group["params"]}
    for name, parameter in trainer.network.named_parameters():
        # A table of relative positions serves every layer, and has the top one's rate.
        expected = 0.25 if ".embeddings." in name else 0.5 if ".0." in name else 1.0 if "encoder" in name else 7.0
        assert groups[id(parameter)]["peak_lr"] == expected, name
        assert (groups[id(parameter)]["weight_decay"] == 0) == (name.endswith("bias") or "norm" in name.lower()), name


def test_the_rate_rises_and_then_falls_linearly():
    factors = [rate_factor(step, 6, Train(warmup=1 / 3)) for step in range(6)]
    assert factors == pytest.approx([1 / 3, 2 / 3, 1, 3 / 4, 2 / 4, 1 / 4])


def test_a_held_rate_falls_only_after_its_share_of_the_steps():
    factors = [rate_factor(step, 8, Train(warmup=1 / 8, hold=0.5)) for step in range(8)]
    assert factors == pytest.approx([1 / 2, 1, 1, 1, 1, 3 / 4, 2 / 4, 1 / 4])


@pytest.mark.parametrize("head", ["linear", "kernel"])
def test_dev_is_scored_before_it_joins_and_each_of_its_rows_is_then_seen_once(text_run, head, monkeypatch):
    settings, seen, batch = {**text_run, "train.epochs": 4, "model.head": head}, [], Trainer.batch
    apart = finish(make_trainer({**settings, "train.stop_step": 9}))
    monkeypatch.setattr(Trainer, "batch", lambda self, rows: seen.append((self.step, rows)) or batch(self, rows))
    joined = finish(make_trainer({**settings, "data.fold_dev": True, "data.fold_dev_after": 0.75}))
    of_dev = [(row, step) for step, rows in seen for row in rows.tolist() if row >= 48]
    assert sorted(row for row, _ in of_dev) == list(range(48, 78)) and {step for _, step in of_dev} == {9, 10, 11}
    assert joined.best.metrics == apart.history[-1].metrics and joined.data_rows == 78
    assert head == "linear" or len(joined.network.head.anchors) == 78


def test_accumulation_equals_a_large_batch_with_a_partial_last_group(text_run):
    settings = {**text_run, "model.dropout": 0, "model.encoder_dropout": 0}
    whole = finish(make_trainer({**settings, "train.batch_size": 30}))
    parts = finish(make_trainer({**settings, "train.batch_size": 10, "train.grad_accum": 3}))
    assert whole.step == parts.step == 4
    np.testing.assert_allclose(parts._best_outputs[:, :-1], whole._best_outputs[:, :-1], atol=1e-4)


def test_clipping_matches_torch():
    ours, theirs = ([torch.nn.Parameter(torch.zeros(3, size)) for size in (2, 5)] for _ in range(2))
    for first, second in zip(ours, theirs, strict=True):
        first.grad, second.grad = torch.full_like(first, 2.0), torch.full_like(second, 2.0)
    clip_gradients(ours, 0.5)
    torch.nn.utils.clip_grad_norm_(theirs, 0.5)
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])


@pytest.mark.parametrize(("metric", "best_step", "stops"), [("kappa", 2, True), ("loss", 4, False)])
def test_each_metric_stops_in_its_own_direction(metric, best_step, stops):
    values = [0.5, 0.9, 0.6, 0.4]
    history = [Evaluation(n + 1, 9, n, 0, {"kappa": v, "loss": v}, False) for n, v in enumerate(values)]
    assert Goal(metric).best(history).step == best_step
    assert Goal(metric).is_out_of_patience(history, 2) == stops


def test_the_best_weights_are_kept_and_not_the_last(text_run):
    trainer = finish(make_trainer({**text_run, "train.epochs": 30, "train.lr": 0.3, "train.metric": "loss"}))
    losses = [evaluation.metrics["loss"] for evaluation in trainer.history]
    assert trainer.step < trainer.total_steps and trainer.best.metrics["loss"] == min(losses) < losses[-1]
    trainer.network.load_state_dict(trainer.best_weights, strict=False)
    np.testing.assert_array_equal(trainer._outputs(trainer.dataset.dev_rows)[:, :-1], trainer._best_outputs[:, :-1])


def test_the_probe_fits_before_any_step(text_run):
    frozen = {**text_run, "train.lr": 0, "train.head_lr": 0, "train.epochs": 1}
    probed, random = (make_trainer({**frozen, "model.head_init": init}).advance() for init in ("probe", "random"))
    assert probed.train_loss < random.train_loss - 0.25


def test_the_probe_finds_classes_of_two_rows_beside_a_large_one():
    random, targets = np.random.default_rng(0), np.array([*range(100), *range(100), *[0] * 50])
    features = torch.from_numpy(random.normal(size=(100, 32))[targets] + random.normal(0, 0.3, (250, 32))).float()
    rows = Split(Texts(([""] * 250,)), targets, np.arange(250))
    loss = Loss(SingleLabel(tuple(map(str, range(100)))), rows, Train(), torch.device("cpu"))
    head = fit_linear_head(features, loss.labelled(rows, np.arange(250)), loss)
    logits = (features - head["centre"]) @ head["weight"].T + head["bias"]
    assert logits.softmax(dim=1)[np.arange(250), targets].median() > 0.5


def test_balanced_weights_make_classes_count_alike(text_run):
    data = make_trainer(text_run).dataset
    weights = Loss(data.problem, data.train, Train(class_weights="balanced"), torch.device("cpu")).class_weights
    assert weights.numpy() * np.bincount(data.train.targets) == pytest.approx([16, 16, 16])


def test_a_non_finite_loss_ends_the_run_at_once(text_run):
    trainer = make_trainer({**text_run, "train.lr": 1e30, "train.batch_size": 2})
    with pytest.raises(Diverged, match="Lower train.lr"):
        trainer.advance()
    assert trainer.step < 5


def limit_memory(monkeypatch, most_rows):
    batch_loss = Trainer._batch_loss

    def limited(self, batch):
        if len(batch["targets"]) > most_rows:
            raise torch.OutOfMemoryError("out of memory")
        return batch_loss(self, batch)

    monkeypatch.setattr(Trainer, "_batch_loss", limited)


def test_out_of_memory_keeps_the_effective_batch_size(text_run, monkeypatch):
    limit_memory(monkeypatch, 5)
    monkeypatch.setattr(torch.cuda, "empty_cache", emptying := mock.Mock())
    asked = train(overrides=text_run).config.train
    used = load_config("model/exact_config.yaml").train
    assert (asked.batch_size, used.batch_size, used.grad_accum) == (16, 4, 4) and emptying.call_count == 2


def test_out_of_memory_at_one_example_fails_and_frees_the_folder(text_run, monkeypatch):
    limit_memory(monkeypatch, 0)
    with pytest.raises(OutOfMemory):
        train(overrides=text_run)
    assert not list(Path("model").iterdir())


def test_an_out_folder_with_other_content_is_refused_untouched(text_run):
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("keep")
    with pytest.raises(InputError, match="already holds something else"):
        train(overrides=text_run, out="notes")
    assert files.read_folder(Path("notes")) == {"mine.txt": b"keep"}

    first = train(overrides=text_run)
    saved = files.read_folder(first.folder)
    with pytest.raises(InputError, match=r"differs in: train\.lr"):
        train(overrides={**text_run, "train.lr": 1e-5})
    with FileLock("model/.lock"), pytest.raises(InputError, match="Another training"):
        train(overrides=text_run)
    assert train(overrides=text_run).metrics == first.metrics
    assert files.read_folder(first.folder) == saved


def test_a_full_disk_leaves_the_old_content(monkeypatch):
    files.write_folder(Path("best"), {"weights": b"old"})

    def full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files.os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        files.write_folder(Path("best"), {"weights": b"new"})
    with pytest.raises(OSError, match="No space"):
        files.write_file(Path("best/weights"), b"new")
    assert files.read_folder(Path()) == {"best/weights": b"old"}


def test_the_command_reports_results_and_bad_input(text_run, capsys):
    Path("run.yaml").write_text(json.dumps(text_run))
    assert command("cls_core.train", "--config", "run.yaml", "--set", "train.epochs=1") == 0
    assert "test: accuracy" in capsys.readouterr().out
    assert command("cls_core.train", "--config", "run.yaml", "--set", "train.lrr=1", "--set", "model.dropout=2") == 2
    error = capsys.readouterr().err
    assert "Did you mean train.lr?" in error and "model.dropout cannot be 2" in error and "Traceback" not in error


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran").resolve(),)


def test_a_pickle_in_a_model_folder_is_not_run(text_run):
    files.write_folder(Path("hostile"), files.read_folder(Path(text_run["model.name"])))
    Path("hostile/model.safetensors").unlink()
    torch.save({"weight": Payload()}, "hostile/pytorch_model.bin")
    with pytest.raises(InputError, match="could not be loaded"):
        make_trainer({**text_run, "model.name": "./hostile"})
    assert not Path("ran").exists()


def test_a_gpu_avoids_cudnn_attention_and_has_tf32_in_steps_only():
    runtime, backends = Runtime(torch.device("cuda"), "fp32", 1), torch.backends.cuda
    before = backends.matmul.fp32_precision
    with runtime.autocast():
        assert not backends.cudnn_sdp_enabled() and backends.matmul.fp32_precision == before != "tf32"
    with runtime.stepping():
        assert backends.matmul.fp32_precision == "tf32"
    assert backends.cudnn_sdp_enabled() and backends.matmul.fp32_precision == before


def test_a_torch_without_cuda_says_so_on_a_gpu_machine(monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    mention_unusable_gpu.__wrapped__()
    assert "built without CUDA" in capsys.readouterr().err


def test_a_hub_model_is_pinned_to_its_commit(text_run, encoder, monkeypatch):
    """In a hub cache of our own, whose main branch moves on between two trainings."""
    repository = Path("hub/models--we--tiny").resolve()
    commits = {"a" * 40: encoder(), "b" * 40: encoder("distilbert")}
    for commit, folder in commits.items():
        shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for out, commit in zip(("first", "again"), commits, strict=True):
        (repository / "refs/main").write_text(commit)
        config = {**text_run, "model.name": "we/tiny"} if out == "first" else "first/config.yaml"
        assert train(config, out=out).config.model.revisions == {"we/tiny": "a" * 40}
    assert Path("first/model.safetensors").read_bytes() == Path("again/model.safetensors").read_bytes()


def test_a_repeated_command_means_what_it_meant_when_its_folder_was_written(text_run):
    """Format 1 did not keep near-duplicates together, and so held out other rows."""
    lines = Path(text_run["data.path"], "train.csv").read_text().splitlines()
    Path("rows.csv").write_text("\n".join([*lines, *(f"Hello {line}" for line in lines[1:])]))
    settings = {**text_run, "data.path": "rows.csv"}
    former = {"data.split_version": 1, "model.pooling": "mean", "model.prefix": ""}
    first = train(overrides={**settings, **former})
    request, known_then = (
        Path("model/request.json"),
        flatten(read_yaml(ROOT / "tests/stored/v1/mlruns/studies/space/best_config.yaml")),
    )
    stored = json.loads(request.read_text())
    request.write_text(
        json.dumps(
            {key: value for key, value in stored.items() if key in known_then.keys() - {"format_version"} or " " in key}
        )
    )
    assert [train(overrides=settings).metrics for _ in range(2)] == [first.metrics] * 2


@pytest.mark.parametrize("changes", [{}, {"model.head": "kernel", "train.freeze": 1}, {"adversarial.method": "fgm"}])
def test_a_training_goes_on_from_its_state_at_any_batch(text_run, changes):
    whole = finish(make_trainer({**text_run, **changes, "train.grad_accum": 2}))
    for batches in range(3, 99):
        stopped = Trainer(whole.config, whole.dataset, on_batch=(on_batch := mock.Mock()))
        on_batch.side_effect = [*[None] * batches, InterruptedError]
        with suppress(InterruptedError):
            finish(stopped)
            break
        (resumed := Trainer(whole.config, whole.dataset)).load_state_dict(stopped.state_dict())
        assert finish(resumed).history == whole.history
        torch.testing.assert_close(resumed.final_weights(), whole.final_weights(), rtol=0, atol=0)
    assert batches > 6


def test_a_frozen_model_that_dev_joins_late_trains_from_the_command(text_run):
    frozen = {"train.freeze": "all", "model.head": "kernel", "data.fold_dev": True, "data.fold_dev_after": 0.8}
    assert train(overrides={**text_run, **frozen}).metrics["rows"]["train"] == 78
