"""The loop's plain record of one evaluation, and the rules that read a history of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from cls_core.scoring.metrics import direction


@dataclass(frozen=True)
class Evaluation:
    step: int
    total_steps: int
    epoch: float
    # Mean since the previous evaluation.
    train_loss: float
    metrics: dict[str, float]
    in_warmup: bool

    @property
    def progress(self) -> float:
        return self.step / self.total_steps


def merit(metrics: dict[str, float], metric: str) -> tuple[float, float]:
    """Higher is better. Accuracy ties often on a small dev set; the lower loss settles it."""
    return direction(metric) * metrics[metric], -metrics["loss"]


def best_evaluation(history: Sequence[Evaluation], metric: str) -> Evaluation:
    return max(history, key=lambda evaluation: merit(evaluation.metrics, metric))


def is_out_of_patience(history: Sequence[Evaluation], metric: str, patience: int | None) -> bool:
    """Evaluations during warm-up do not count against a run: its rate has not arrived yet."""
    if patience is None or not history:
        return False
    scores = [merit(evaluation.metrics, metric)[0] for evaluation in history]
    since_best = history[scores.index(max(scores)) + 1 :]
    return sum(not evaluation.in_warmup for evaluation in since_best) >= patience
