"""What MLflow should show for a study. The tracker makes it so."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cls_core.runtime.files import digest
from cls_core.runtime.terminal import show
from cls_core.training.record import Evaluation
from tune.reporting.summary import column_titles, point_cells, verdict, verdict_word
from tune.study.record import REPORT, Study
from tune.study.runs import USED_KEYS, Run

PARENT = "study"
_STATUSES = {
    "complete": "FINISHED",
    "pruned": "KILLED",
    "failed": "FAILED",
    "running": "RUNNING",
    "interrupted": "KILLED",
}
_VALUES_IN_NAME = 3


@dataclass(frozen=True)
class TrackedRun:
    # Unique within the study, so that a run is found again instead of made twice.
    key: str
    parent_key: str | None
    name: str
    state: str
    started: float
    ended: float | None
    params: dict[str, str]
    tags: dict[str, str]
    # Name, value and step.
    metrics: list[tuple[str, float, int]] = field(default_factory=list)
    artifacts: list[str] = field(default_factory=list)

    @property
    def status(self) -> str:
        return _STATUSES[self.state]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_params(settings: dict[str, Any]) -> dict[str, str]:
    return {key: _text(value) for key, value in settings.items()}


def prefixed(prefix: str, metrics: dict[str, float] | None, step: int = 0) -> list[tuple[str, float, int]]:
    return [(f"{prefix}_{name}", value, step) for name, value in (metrics or {}).items()]


def curves(history: list[Evaluation], metric: str) -> list[tuple[str, float, int]]:
    """Named apart from the final metrics, since MLflow's table shows a curve's last value and not its best."""
    return [
        point
        for e in history
        for point in prefixed(
            "curve", {"train_loss": e.train_loss, "loss": e.metrics["loss"], metric: e.metrics[metric]}, e.step
        )
    ]


def _shared_tags(study: Study) -> dict[str, str]:
    versions = {f"version.{name}": number for name, number in study.fact("versions").items()}
    return {"study": study.name, "data_fingerprint": digest(study.definition["data"]), **versions}


def study_run(study: Study, state: str) -> TrackedRun:
    tags = {**_shared_tags(study), "kind": "study", "metric": study.metric}
    tags.update({f"space.{dimension.key}": dimension.describe() for dimension in study.space.dimensions})
    tags.update({f"search.{key}": _text(value) for key, value in study.definition["settings"].items()})
    runs = [*study.finished(), *study.confirmations.values()]
    ended = max((run.outcome.recorded for run in runs if run.outcome), default=study.fact("created"))
    # The step grows with the study, so MLflow shows the newest values after an extension.
    step, metrics, artifacts = len(runs), [], []
    if (leader := study.leader()) and leader.score is not None:
        tags["winner_trial"] = str(leader.number)
        metrics.append(("best_score", leader.score, step))
    if state == "complete" and (conclusion := study.conclusion()):
        sentence = verdict(study, conclusion)
        tags.update({"verdict": verdict_word(conclusion), "mlflow.note.content": sentence})
        ends = dict(zip(("low", "high"), conclusion.interval or [conclusion.gain or 0.0] * 2, strict=True))
        if conclusion.gain is not None:
            metrics += [
                ("gain", conclusion.gain, step),
                *(prefixed("gain", ends, step) if conclusion.confirmed else []),
            ]
        metrics += prefixed("test", conclusion.test, step)
        artifacts = [str(study.folder / name) for name in (REPORT, "best_config.yaml")]
    finished = None if state == "running" else ended
    return TrackedRun(PARENT, None, study.name, state, study.fact("created"), finished, {}, tags, metrics, artifacts)


def trial_run(study: Study, run: Run, is_winner: bool = False, unfinished: str = "running") -> TrackedRun:
    """A confirmation run goes under its trial, so that the study's children are its trials alone."""
    outcome, settings = run.outcome, run.config.effective()
    tags, metrics = _shared_tags(study), []
    if run.seed is None:
        keys = [key for key in study.space.keys if key in run.point][:_VALUES_IN_NAME]
        values = " ".join(
            f"{title}={cell}" for title, cell in zip(column_titles(keys), point_cells(run, keys), strict=True)
        )
        parent, name = PARENT, f"{run.name}: {values if run.number else 'base'}"[:200]
        tags.update(kind="trial", trial=str(run.number), winner=show(is_winner))
    else:
        parent, name = f"trial {run.number}", f"confirm {run.name}"
        tags.update(kind="confirm", confirms_trial=str(run.number))
    if outcome is None:
        # A param cannot change once it is logged.
        params = as_params({key: value for key, value in settings.items() if key not in USED_KEYS})
        return TrackedRun(run.name, parent, name, unfinished, time.time(), None, params, tags)
    tags.update({key: value for key in ("reason", "device", "worker") if (value := getattr(outcome, key))})
    finals = {"score": run.score, "seconds": outcome.seconds, "latency_ms": run.latency_ms}
    finals.update(examples_per_second=outcome.examples_per_second, best_step=run.best.step if run.best else None)
    metrics += [(key, value, 0) for key, value in finals.items() if value is not None]
    metrics += prefixed("dev", run.best.metrics if run.best else None) + curves(outcome.history, run.metric)
    started = outcome.recorded - outcome.seconds
    return TrackedRun(run.name, parent, name, run.state, started, outcome.recorded, as_params(settings), tags, metrics)


def retrain_record(study: Study, key: str) -> Path:
    return study.folder / "retrained" / f"{key}.json"


def all_runs(study: Study, state: str) -> list[TrackedRun]:
    """Parents before their children."""
    conclusion = study.conclusion()
    winner = conclusion.winner if conclusion else None
    unfinished = "running" if state == "running" else "interrupted"
    retrains = sorted(retrain_record(study, "any").parent.glob("*.json"))
    return [
        study_run(study, state),
        *(trial_run(study, trial, trial.number == winner, unfinished) for trial in study.trials.values()),
        *(trial_run(study, run) for run in study.confirmations.values()),
        *(TrackedRun(**json.loads(path.read_bytes())) for path in retrains),
    ]
