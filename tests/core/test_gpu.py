"""Needs neither Ray nor MLflow: `pytest tests/core -m gpu`."""

import numpy as np
import pytest
import torch

import cls_core
from cls_core.train import train
from tests.tiny import FAMILIES, make_trainer

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_on_a_gpu_is_plain_on_the_cpu(text_run, encoder, family):
    settings = {**text_run, "model.name": encoder(family), "model.head_init": "random"}
    trainers = make_trainer({**settings, "train.device": "cuda"}), make_trainer({**settings, "train.fast": False})
    np.testing.assert_allclose(*(t._outputs(t.dataset.dev_rows)[:, :-1] for t in trainers), atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_bf16_gradients_are_the_plain_ones(text_run, encoder, family):
    settings = {**text_run, "model.name": encoder(family), "train.device": "cuda", "train.optimizer": "adam"}
    settings.update({"model.head_init": "random", "model.dropout": 0.0, "model.encoder_dropout": 0.0})
    gradients = []
    for changes in ({"train.precision": "bf16"}, {"train.fast": False}):
        trainer = make_trainer({**settings, **changes})
        trainer.network.train()
        trainer._batch_loss(trainer.batch(np.arange(16))).backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in trainer.network.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 0.05 * gradients[1].norm()


@pytest.mark.parametrize("precision", ["auto", "fp32", "fp16"])
@pytest.mark.parametrize("method", ["none", "pgd"])
def test_a_gpu_model_learns_and_runs_on_the_cpu(text_run, texts, precision, method):
    changes = {"train.device": "cuda", "train.precision": precision, "train.grad_accum": 2, "train.epochs": 10}
    trained = train(overrides={**text_run, **changes, "adversarial.method": method, "adversarial.epsilon": 0.1})
    history = trained.metrics["history"]
    assert history[-1]["train_loss"] < history[0]["train_loss"]
    on_cpu = cls_core.load("model", device="cpu", precision="fp32").evaluate(texts() / "dev.csv")
    assert on_cpu.metrics["loss"] == pytest.approx(trained.metrics["dev"]["loss"], abs=0.05)


@pytest.mark.parametrize("kind", ["bert", "average"])
def test_a_graph_trains_on_a_gpu(graph_run, kind):
    settings = {**graph_run, "model.encoder": kind, "train.device": "cuda", "train.epochs": 20}
    history = train(overrides=settings).metrics["history"]
    assert history[-1]["train_loss"] < history[0]["train_loss"]
