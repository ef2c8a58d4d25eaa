"""What MLflow should show for a study. The tracker makes it so."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cls_core.config.fields import Role, as_list
from cls_core.runtime.files import digest
from cls_core.runtime.terminal import show
from cls_core.training.record import Evaluation
from tune import delivery
from tune.reporting.tables import column_titles, point_cells, value_text
from tune.reporting.verdict import verdict, verdict_word
from tune.study.files import BEST_CONFIG
from tune.study.record import REPORT, SHARED_REPORT, Study
from tune.study.runs import Run, short_name

PARENT = "study"
# Pruning and a time budget end a run as planned, and the tag `state` tells which it was.
_STATUSES = {"failed": "FAILED", "running": "RUNNING", "interrupted": "KILLED"}
_VALUES_IN_NAME = 3


@dataclass(frozen=True)
class TrackedRun:
    """One MLflow run as it should be."""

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
    # Text files, by name.
    artifacts: dict[str, str] = field(default_factory=dict)
    # Each with its `split`, `name`, `digest` and number of `rows`.
    datasets: list[dict[str, Any]] = field(default_factory=list)

    @property
    def status(self) -> str:
        return _STATUSES.get(self.state, "FINISHED")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_params(settings: dict[str, Any]) -> dict[str, str]:
    return {key: _text(value) for key, value in settings.items()}


def prefixed(prefix: str, metrics: dict[str, float] | None, step: int = 0) -> list[tuple[str, float, int]]:
    """A user's own metric has a colon in its name, which MLflow refuses on Windows."""
    return [(f"{prefix}_{name.replace(':', '.')}", value, step) for name, value in (metrics or {}).items()]


def curves(history: Sequence[Evaluation], metric: str) -> list[tuple[str, float, int]]:
    """Named apart from the final metrics, since MLflow's table shows a curve's last value and not its best."""
    points = []
    for e in (evaluation for evaluation in history if evaluation.metrics):
        values = {"train_loss": e.train_loss, "loss": e.metrics["loss"], metric: e.metrics[metric]}
        points += prefixed("curve", values, e.step)
    return points


def _shared_tags(study: Study) -> dict[str, str]:
    versions = {f"version.{name}": number for name, number in study.header.versions.items()}
    source = {"mlflow.source.name": study.definition.source or "tune.search", "mlflow.source.type": "LOCAL"}
    return {"study": study.name, "data_fingerprint": digest(study.definition.data), **versions, **source}


def _datasets(study: Study) -> list[dict[str, Any]]:
    definition, found = study.definition, []
    for split, rows in definition.rows.items():
        path = next(filter(None, (definition.base.get(f"data.{key}") for key in (split, "path", "train"))), "")
        name = f"{' + '.join(Path(one).name for one in as_list(path))} ({split})"
        found.append({"split": split, "name": name, "digest": definition.data[split][:16], "rows": rows})
    return found


def _artifacts(study: Study) -> dict[str, str]:
    """No text of the user's data may reach a tracking server."""
    paths = {REPORT: study.folder / SHARED_REPORT, BEST_CONFIG: study.folder / BEST_CONFIG}
    return {name: path.read_text("utf-8") for name, path in paths.items() if path.exists()}


def study_run(study: Study, state: str) -> TrackedRun:
    tags = {**_shared_tags(study), "kind": "study", "metric": study.metric}
    tags.update({f"space.{dimension.key}": dimension.describe() for dimension in study.space.dimensions})
    tags.update({f"search.{key}": _text(value) for key, value in study.settings.model_dump().items()})
    times = [run.outcome.recorded for run in study.runs.values() if run.outcome]
    # The step grows with the study, so MLflow shows the newest values after an extension.
    step, metrics, artifacts = len(times), [], {}
    if (winner := delivery.winner(study)) and winner.score is not None:
        tags["winner_trial"] = winner.label
        scored = delivery.scored_on_dev(study, last)[0] if (last := study.last_conclusion()) else winner
        metrics.append(("best_score", scored.score or 0, step))
    if state == "complete" and (conclusion := study.conclusion()):
        tags.update({"verdict": verdict_word(study, conclusion), "mlflow.note.content": verdict(study, conclusion)})
        if gain := conclusion.gain:
            metrics.append(("gain", gain.value, step))
            metrics += prefixed("gain", dict(zip(("low", "high"), gain.interval or (), strict=False)), step)
        metrics += prefixed("test", conclusion.test, step) + prefixed("base_test", conclusion.base_test, step)
        artifacts = _artifacts(study)
    ended = None if state == "running" else max(times, default=study.header.created)
    return TrackedRun(
        PARENT, None, study.name, state, study.header.created, ended, {}, tags, metrics, artifacts, _datasets(study)
    )


def _title(study: Study, run: Run) -> str:
    if run.number is None:
        return run.name if run.name.startswith(run.kind) else f"{run.kind} {run.name}"
    keys = [key for key in study.space.keys if key in run.point][:_VALUES_IN_NAME]
    values = (f"{title}={cell}" for title, cell in zip(column_titles(keys), point_cells(run, keys), strict=True))
    return f"{run.name}: {'base' if run.is_base else ' '.join(values)}"[:200]


def shown_name(study: Study, key: str) -> str:
    """MLflow sorts params by name, and Compare opens on the first three. So the first searched keys get a number."""
    name, first = "encoder" if key == "model.name" else key, study.space.keys[:_VALUES_IN_NAME]
    return f"{first.index(key) + 1} {name}" if key in first else name


def _params(study: Study, run: Run) -> dict[str, str]:
    """A param cannot change once it is logged, so what is settled only as the run goes waits for its end."""
    if run.outcome is None and run.is_screen:
        return {}
    settings = run.exact_config.effective()
    unsettled = [] if run.outcome else run.config.keys_with(Role.RESOLVED)
    encoder = {"encoder": short_name(settings["model.name"])} if "model.name" in settings else {}
    settled = {key: value for key, value in settings.items() if key not in unsettled}
    first = {shown_name(study, key): settled[key] for key in study.space.keys[:_VALUES_IN_NAME] if key in settled}
    first.update({name: encoder["encoder"] for name in first if name.endswith(" encoder")})
    return as_params({**first, **encoder, **settled})


def _variant_runs(screen: Run, own: TrackedRun) -> list[TrackedRun]:
    variants = screen.outcome.variants if screen.outcome else []
    runs = []
    for variant in variants:
        name = " ".join(f"{key.rpartition('.')[2]}={value_text(key, value)}" for key, value in variant.settings.items())
        scores = {"score": variant.metrics[screen.goal.metric], "smooth": variant.smooth}
        metrics = [(key, value, 0) for key, value in scores.items()] + prefixed("leave_one_out", variant.metrics)
        params = {"encoder": own.params["encoder"], **as_params(variant.settings)}
        tags = {"study": own.tags["study"], "kind": "variant"}
        runs.append(
            TrackedRun(f"{own.key}: {name}", own.key, name, "complete", own.started, own.ended, params, tags, metrics)
        )
    return runs


def runs_of(
    study: Study, run: Run, rank: int | None = None, unfinished: str = "running", history: Sequence[Evaluation] = ()
) -> list[TrackedRun]:
    """A run that repeats a candidate goes under that candidate, and a screen's variants go under it.

    The candidates of a finished study have a `rank`, which is 1 for the winner.
    """
    candidate, outcome, is_winner = study.runs[run.repeats or run.name], run.outcome, rank == 1
    tags = {**_shared_tags(study), "kind": run.kind}
    if run.repeats:
        tags["confirms_trial" if run.kind == "confirm" else "repeats"] = candidate.label
    else:
        tags.update({"winner": show(is_winner), **({} if run.number is None else {"trial": run.label})})
    data = [entry for entry in _datasets(study) if entry["split"] != "test"]
    place = run.name, run.repeats or PARENT, "WINNER " * is_winner + _title(study, run)
    # Compare opens on the metric that was logged first, so the score so far comes before the curves.
    score = run.score if outcome else run.goal.best(history).metrics.get(study.metric) if history else None
    # MLflow shows the value of the highest step, which must be the final one.
    step = len(outcome.history) + 1 if outcome else len(history)
    metrics = [
        *([] if score is None else [("score", score, step)]),
        *curves(outcome.history if outcome else history, study.metric),
    ]
    own = TrackedRun(*place, unfinished, time.time(), None, _params(study, run), tags, metrics, datasets=data)
    if outcome is None:
        return [own]
    device = outcome.resolved.device if outcome.resolved else ""
    tags.update({k: v for k, v in {"reason": outcome.reason, "device": device, "worker": outcome.worker}.items() if v})
    finals = {"smooth": run.smooth, "best_step": run.best.step if run.best else None}
    finals.update(seconds=outcome.seconds, latency_ms=run.latency_ms, examples_per_second=outcome.examples_per_second)
    finals["ms_per_text"] = 1000 * outcome.variants[0].seconds_per_text if outcome.variants else None
    metrics += [(key, value, 0) for key, value in finals.items() if value is not None]
    # The step grows with the study, so that an extension's ranks take the place of the earlier ones.
    metrics += [("rank", rank, len(study.runs))] if rank else []
    metrics += prefixed("leave_one_out" if outcome.variants else "dev", run.best.metrics if run.best else None)
    own = replace(own, state=str(run.state), started=outcome.recorded - outcome.seconds, ended=outcome.recorded)
    return [own, *_variant_runs(run, own)]


def retrain_record(study: Study, key: str) -> Path:
    return study.folder / "retrained" / f"{key}.json"


def all_runs(study: Study, state: str) -> list[TrackedRun]:
    """Parents before their children."""
    winner = delivery.winner(study) if study.conclusion() else None
    unfinished = "running" if state == "running" else "interrupted"
    by_merit = sorted(study.candidates, key=lambda run: (study.is_eligible(run), run.merit), reverse=True)
    names = dict.fromkeys(run.name for run in (winner, *by_merit)) if winner else {}
    ranks = {name: rank for rank, name in enumerate(names, start=1)}
    ours = [tracked for run in study.runs.values() for tracked in runs_of(study, run, ranks.get(run.name), unfinished)]
    records = sorted(retrain_record(study, "any").parent.glob("retrain-*.json"))
    retrains = [TrackedRun(**{**json.loads(path.read_bytes()), "artifacts": {}}) for path in records]
    return [study_run(study, state), *ours, *(run for run in retrains if run.parent_key in study.runs)]
