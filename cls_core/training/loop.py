"""The one training loop. It advances an evaluation at a time and knows nothing of who drives it."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cls_core.config.schema import RunConfig
from cls_core.data.dataset import Dataset
from cls_core.runtime.device import Runtime, keep_freed_memory
from cls_core.runtime.errors import Diverged
from cls_core.scoring.decisions import Calibration, calibrate, judge
from cls_core.scoring.metrics import Outcomes, choose_metric, score
from cls_core.tasks.interface import Batch, task_for, to_device
from cls_core.training.adversarial import Passes
from cls_core.training.inference import infer
from cls_core.training.loss import Loss
from cls_core.training.optimizer import Updater, warmup_steps
from cls_core.training.probe import probe_head
from cls_core.training.record import Evaluation, best_evaluation, is_out_of_patience

# Looking at a GPU's loss makes the host wait for it.
_GPU_STEPS_BETWEEN_CHECKS = 50
_ORDER_STREAM, _STEP_STREAM = 0, 1


class Trainer:
    """All randomness follows from the seed and the step number, so a resumed run needs no random state."""

    def __init__(self, config: RunConfig, dataset: Dataset) -> None:
        keep_freed_memory()
        self.runtime = Runtime.choose(config.train.device, config.train.precision, config.train.threads)
        self.metric = choose_metric(config.train.metric, dataset.labels.problem)
        used = {"train.precision": self.runtime.precision, "train.threads": self.runtime.threads}
        self.config = config.replace({**used, "train.metric": self.metric})
        self.settings = self.config.train
        self.dataset = dataset
        self.train = dataset.train.joined(dataset.dev) if config.data.fold_dev else dataset.train

        self.batch_size = self.settings.batch_size or len(self.train)
        self.step_size = self.batch_size * self.settings.grad_accum
        self.steps_per_epoch = math.ceil(len(self.train) / self.step_size)
        self.total_steps = self.settings.max_steps or self.settings.epochs * self.steps_per_epoch
        self.last_step = min(self.settings.stop_step or self.total_steps, self.total_steps)

        self.step, self.examples_seen, self.training_seconds = 0, 0, 0.0
        self.history: list[Evaluation] = []
        self.best_weights: dict[str, Tensor] = {}
        self.best_logits = np.empty(0)
        self._order: tuple[int, np.ndarray] | None = None
        with self.runtime.active():
            self._build()
        self.ready_at = time.time()

    def _build(self) -> None:
        self.runtime.seed(self.settings.seed)
        data = Dataset(self.train, self.dataset.dev, None, self.dataset.labels)
        self.setup = task_for(self.config).build(self.config, data)
        self.network = self.setup.network.to(self.runtime.device)
        balanced = self.settings.class_weights == "balanced"
        self.loss = Loss(data.labels, self.train.targets, balanced, self.runtime.device)
        if self.config.effective().get("model.head_init") == "probe":
            probe_head(self.setup, self.train, self.loss, self.runtime)
        self.updater = Updater(self.network, self.settings, self.total_steps, self.runtime)

    @property
    def done(self) -> bool:
        patience = None if self.config.data.fold_dev else self.settings.patience
        return self.step >= self.last_step or is_out_of_patience(self.history, self.metric, patience)

    @property
    def best(self) -> Evaluation:
        """With dev folded into train its scores mean nothing, and the last weights are kept."""
        return self.history[-1] if self.config.data.fold_dev else best_evaluation(self.history, self.metric)

    @property
    def examples_per_second(self) -> float:
        return self.examples_seen / self.training_seconds

    def advance(self, on_step: Callable[["Trainer"], None] | None = None) -> Evaluation:
        """Train up to the next evaluation and return it."""
        with self.runtime.active():
            self.network.train()
            started, seen_before = time.perf_counter(), self.examples_seen
            loss_sum = torch.zeros((), device=self.runtime.device)
            while True:
                loss_sum += self.train_step()
                if self.runtime.device.type == "cpu" or self.step % _GPU_STEPS_BETWEEN_CHECKS == 0:
                    self._require_finite(float(loss_sum))
                if on_step:
                    on_step(self)
                if self._is_evaluation_due():
                    break
            train_loss = self._require_finite(float(loss_sum)) / (self.examples_seen - seen_before)
            self.training_seconds += time.perf_counter() - started
            return self._evaluate(train_loss)

    def stop_here(self) -> None:
        """End at the current step, and record it so that the config still reproduces the run."""
        if self.step < self.last_step:
            self.last_step = self.step
            self.config = self.config.replace({"train.stop_step": self.step})

    def _is_evaluation_due(self) -> bool:
        per_epoch, steps = self.settings.evals_per_epoch, self.steps_per_epoch
        return self.step >= self.last_step or self.step * per_epoch // steps > (self.step - 1) * per_epoch // steps

    def _require_finite(self, value: float) -> float:
        if not math.isfinite(value):
            raise Diverged(f"The loss became {value} at step {self.step}. Lower train.lr and train.head_lr.")
        return value

    def _step_rows(self) -> np.ndarray:
        epoch, position = divmod(self.step, self.steps_per_epoch)
        if self._order is None or self._order[0] != epoch:
            random = np.random.default_rng([self.settings.seed, _ORDER_STREAM, epoch])
            self._order = epoch, random.permutation(len(self.train))
        return self._order[1][position * self.step_size : (position + 1) * self.step_size]

    def train_step(self) -> Tensor:
        """One optimizer step. Returns the clean loss, summed over its examples."""
        rows = self._step_rows()
        random = np.random.default_rng([self.settings.seed, _STEP_STREAM, self.step])
        self.runtime.seed(int(random.integers(2**62)))
        attacked = self.config.adversarial.method != "none" and random.random() < self.config.adversarial.prob
        scale = self.updater.scaler.scale
        loss_sum = torch.zeros((), device=self.runtime.device)
        for start in range(0, len(rows), self.batch_size):
            part = rows[start : start + self.batch_size]
            targets = self.loss.as_tensor(self.train.targets[part])
            batch = to_device({**self.setup.train.batch(part), "targets": targets}, self.runtime.device)
            # Divided by the step's true size, so a last, partial group weighs as much as a full one.
            passes = Passes(partial(self._batch_loss, batch), lambda loss: scale(loss / len(rows)))
            if attacked:
                loss_sum += passes.under_attack(*self.network.attack_target(batch), self.config.adversarial)
            else:
                loss_sum += passes.clean()
        self.updater.update(self.step)
        self.step += 1
        self.examples_seen += len(rows)
        return loss_sum

    def _batch_loss(self, batch: Batch) -> Tensor:
        with self.runtime.autocast():
            return self.loss(self.network(batch), batch["targets"])

    def _evaluate(self, train_loss: float) -> Evaluation:
        logits = infer(self.network, self.setup.dev, self.runtime)
        self._require_finite(float(np.abs(logits).max()))
        dev, labels = self.dataset.dev, self.dataset.labels
        # Only a multi-label decision depends on the calibration.
        calibration = self._calibrate(logits) if labels.problem == "multi_label" else Calibration()
        evaluation = Evaluation(
            step=self.step,
            total_steps=self.total_steps,
            epoch=self.step / self.steps_per_epoch,
            train_loss=train_loss,
            metrics=score(judge(logits, dev.targets, labels, calibration), dev.targets, labels),
            in_warmup=self.step <= warmup_steps(self.settings, self.total_steps),
        )
        self.history.append(evaluation)
        if self.best is evaluation:
            self.best_logits = logits
            for name, weight in self.network.state_dict().items():
                self.best_weights[name] = weight.to("cpu", copy=True)
        return evaluation

    def _calibrate(self, logits: np.ndarray) -> Calibration:
        if self.config.data.fold_dev:
            threshold = self.settings.threshold
            return Calibration(self.settings.temperature or 1.0, 0.5 if threshold is None else threshold)
        return calibrate(logits, self.dataset.dev.targets, self.dataset.labels, self.settings)

    def best_calibration(self) -> Calibration:
        return self._calibrate(self.best_logits)

    def best_outcomes(self) -> Outcomes:
        return judge(self.best_logits, self.dataset.dev.targets, self.dataset.labels, self.best_calibration())

    def state_dict(self) -> dict[str, Any]:
        weights = self.network.state_dict()
        return {
            "weights": weights,
            # Sharing the tensors halves the file when the best weights are the current ones.
            "best_weights": weights if self.best is self.history[-1] else self.best_weights,
            "best_logits": torch.from_numpy(self.best_logits),
            "updater": self.updater.state_dict(),
            "history": [asdict(evaluation) for evaluation in self.history],
            "counters": [self.step, self.examples_seen, self.training_seconds],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["weights"])
        self.updater.load_state_dict(state["updater"])
        self.best_weights, self.best_logits = dict(state["best_weights"]), state["best_logits"].numpy()
        self.history = [Evaluation(**evaluation) for evaluation in state["history"]]
        self.step, self.examples_seen, self.training_seconds = state["counters"]
