"""What every task and kind of problem must do. A new task adds a line to `run`."""

import shutil
from pathlib import Path

import pytest

import cls_core
from cls_core.config.schema import CONFIG_CLASSES
from cls_core.scoring.metrics import direction
from cls_core.tasks.catalogue import read_dataset
from cls_core.train import train
from cls_core.training.loop import Trainer
from tests.tiny import finish, make_trainer, write_texts


@pytest.fixture(params=["single_label", "pair", "multi_label", "regression", "chunks", "frozen", "graph", "average"])
def run(request, text_run, graph_run, texts):
    if request.param == "graph":
        return graph_run
    if request.param == "average":
        return {**graph_run, "model.encoder": "average", "train.self_training": 0.1, "train.keep_class_shares": True}
    if request.param == "chunks":
        return {**text_run, "data.truncation": "chunks", "data.max_len": 8, "model.chunk_pooling": "attention"}
    if request.param == "frozen":
        return {**text_run, "train.freeze": 1, "train.contrastive": 0.5, "data.label_names": True}
    return {**text_run, "data.path": str(texts(request.param))}


def test_parameter_groups_cover_every_parameter_once(run):
    trainer = make_trainer(run)
    grouped = [id(parameter) for group in trainer.updater.optimizer.param_groups for parameter in group["params"]]
    assert sorted(grouped) == sorted(
        id(parameter) for parameter in trainer.network.parameters() if parameter.requires_grad
    )


@pytest.mark.parametrize("method", ["none", "fgm"])
def test_training_learns(run, method):
    longer = {"train.epochs": 8, "train.patience": None, "model.head_init": "random", "train.head_lr": 0.02}
    history = finish(make_trainer({**run, **longer, "adversarial.method": method, "adversarial.epsilon": 0.1})).history
    assert history[-1].train_loss < 0.95 * history[0].train_loss


def test_a_moved_model_predicts_and_scores_as_training_reported(run):
    trained = train(overrides=run)
    shutil.move("model", "moved")
    model, data = cls_core.load("moved"), Path(run["data.path"])
    dataset = read_dataset(trained.config)
    on_dev = dataset.problem.score(model.outcomes(dataset.dev), dataset.dev.targets)
    assert on_dev == pytest.approx(trained.metrics["dev"], rel=1e-5)
    source = next(data.glob("test.*"), data)
    assert model.evaluate(source).metrics == trained.metrics["test"]

    predictions = list(model.predict_file(source))
    predicted = [predictions[row]["label"] for row in getattr(dataset.test.inputs, "indices", range(len(dataset.test)))]
    pairs = list(zip(predicted, map(dataset.problem.spell, dataset.test.targets), strict=True))
    if dataset.problem.kind == "regression":
        assert sum((a - b) ** 2 for a, b in pairs) / len(pairs) == pytest.approx(trained.metrics["test"]["mse"])
    else:
        assert sum(a == b for a, b in pairs) / len(pairs) == trained.metrics["test"]["accuracy"]


def test_the_saved_config_repeats_the_run(run):
    train(overrides=run, out="first")
    train("first/config.yaml", out="second")
    assert Path("first/model.safetensors").read_bytes() == Path("second/model.safetensors").read_bytes()


def test_a_resumed_run_ends_as_an_uninterrupted_one(run, monkeypatch, capsys):
    settings = {**run, "train.epochs": 3, "adversarial.method": "fgm", "adversarial.prob": 0.5}
    whole, advance = train(overrides=settings, out="whole"), Trainer.advance

    def interrupted(self, on_step=None):
        if len(self.history) == 2:
            raise KeyboardInterrupt
        return advance(self, on_step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "advance", interrupted)
        train(overrides=settings)
    resumed = train(overrides=settings)
    assert "Resuming from step" in capsys.readouterr().err
    assert resumed.metrics["history"] == whole.metrics["history"]
    assert Path("model/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    assert not Path("model/checkpoint.pt").exists()


def test_the_reported_score_is_the_best_evaluations(run):
    trained = train(overrides={**run, "train.evals_per_epoch": 3})
    metric = read_dataset(trained.config).problem.choose_metric(None)
    scores = [direction(metric) * evaluation["metrics"][metric] for evaluation in trained.metrics["history"]]
    assert direction(metric) * trained.metrics["dev"][metric] == max(scores)


CHUNKS = {"data.truncation": "chunks", "data.max_len": 8}
PGD = {"adversarial.method": "pgd"}
# For each key, another value, and the settings under which it should matter.
SHARED_CHANGES = {
    "train.lr": 1e-4,
    "train.head_lr": 0.05,
    "train.layer_decay": 0.5,
    "train.weight_decay": 0.5,
    "train.warmup": 0.5,
    "train.epochs": 3,
    "train.max_steps": 3,
    "train.stop_step": 1,
    "train.batch_size": 8,
    "train.grad_accum": (2, {"train.batch_size": 8}),
    "train.max_grad_norm": 1e-6,
    "train.evals_per_epoch": (2, {"train.batch_size": 8}),
    "train.patience": (1, {"train.lr": 0, "train.head_lr": 0, "train.epochs": 5}),
    "train.class_weights": "balanced",
    "train.optimizer": ("adam", {"train.optimizer": "adamw"}),
    "train.schedule": ("constant", {"train.schedule": "linear"}),
    "train.stop_epoch": 1,
    "train.contrastive": 1.0,
    "train.precision": "bf16",
    "train.fast": False,
    "model.head_init": ("random", {"model.head_init": "probe"}),
    "model.dropout": 0.3,
    "model.heads": 4,
    "model.layers": 1,
    "adversarial.method": "fgm",
    "adversarial.epsilon": (0.1, PGD),
    "adversarial.alpha": (0.1, PGD),
    "adversarial.steps": (2, PGD),
    "train.hold": (0.9, {"train.schedule": "linear"}),
    "adversarial.prob": (0.2, PGD),
}
POOL = {"model.head": "kernel", "data.unlabelled": "{multi_label}/train.jsonl"}
CHANGES = {
    "text": {
        **SHARED_CHANGES,
        "train.threshold": (0.99, {"data.path": "{multi_label}"}),
        "data.train": "{other}",
        "data.text": ("text_b", {"data.path": "{pair}", "data.text": "text_a"}),
        "data.max_len": 8,
        "data.truncation": ("tail", {"data.max_len": 8}),
        "data.max_chunks": (1, CHUNKS),
        "model.name": "{distilbert}",
        "model.pooling": "attention",
        "model.pool_layers": [-2],
        "model.chunk_pooling": ("attention", CHUNKS),
        "model.encoder_dropout": 0.3,
        "model.pretrained": False,
        "model.prefix": "new",
        "model.head": "kernel",
        "train.freeze": 1,
        "data.label_names": True,
        "data.attributes": ("text_b", {"data.path": "{pair}", "data.text": ["text_a", "text_b"]}),
        "train.self_training": (0.5, POOL),
        "train.pool_rows": (5, {**POOL, "train.self_training": 0.5}),
        "data.weight": ("weight", {"data.path": "weighted.csv"}),
    },
    "graph": {
        **SHARED_CHANGES,
        "train.threshold": (0.99, {"data.problem": "multi_label"}),
        "data.neighbours": 3,
        "data.wl_rounds": 2,
        "model.hidden_size": 16,
        "model.feed_forward_size": 16,
        "model.attention_dropout": 0.0,
        "model.residual": "raw",
        "model.feature_dropout": 0.5,
        "model.smoothing": 0.5,
        "model.encoder": "average",
        "model.reach": (2, {"model.encoder": "average"}),
        "train.self_training": 1.0,
        "train.keep_class_shares": (True, {"train.self_training": 1.0}),
    },
}


@pytest.mark.parametrize(
    ("task", "key"),
    [(task, key) for task, kind in CONFIG_CLASSES.items() for key in kind().flat() if not kind.why_not_searchable(key)],
)
def test_every_searchable_key_changes_the_run(task, key, text_run, graph_run, texts, encoder):
    change = CHANGES[task][key]
    value, context = change if isinstance(change, tuple) else (change, {})
    paths = {kind: texts(kind) for kind in ("pair", "multi_label")}
    paths.update(other=texts() / "test.csv", distilbert=encoder("distilbert"))
    if key == "data.train":
        paths["other"] = write_texts(Path("other"), sizes=(20, 1, 1)) / "train.csv"
    header, *rows = (texts() / "train.csv").read_text().splitlines()
    Path("weighted.csv").write_text("\n".join([f"{header},weight", *(f"{row},{n % 5}" for n, row in enumerate(rows))]))

    def outcome(changes):
        filled = {name: v.format(**paths) if isinstance(v, str) else v for name, v in changes.items()}
        trainer = finish(make_trainer({**(text_run if task == "text" else graph_run), **filled}))
        return [(evaluation.step, evaluation.metrics) for evaluation in trainer.history], trainer.calibration()

    assert outcome(context) != outcome({**context, key: value})
