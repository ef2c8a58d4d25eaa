"""Ends a study: scores the winner and base on test, once, and writes the verdict, the advice and the report."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from cls_core.data.dataset import Dataset, Split
from cls_core.models.folder import acceptance_files, write_metrics
from cls_core.prediction.predictor import Predictor
from cls_core.runtime.device import available_devices
from cls_core.runtime.errors import WorkFailed
from cls_core.runtime.files import write_file
from cls_core.scoring.metrics import direction
from cls_core.scoring.problem import ScoredRows
from cls_core.scoring.uncertainty import Difference, metric_scorer, standard_error
from cls_core.screening.variants import screen_sample
from cls_core.tasks.saved_model import ACCEPTANCE, read_metrics
from tune.execution.coordinator import give_up_if_all_failed
from tune.reporting.advice import advise, importances, rare_class_advice, scored_view
from tune.stages.agenda import Agenda
from tune.stages.choose import Choose
from tune.stages.deliver import Deliver
from tune.study.record import REPORT
from tune.study.runs import Choice, Conclusion, Evidence, Gain, Kind, Run, State


def _predictor(agenda: Agenda, run: Run) -> Predictor:
    """On the device that was asked for, unless only the workers have it."""
    device = run.config.train.device
    return Predictor(agenda.weights.folder(run), device=device if device in available_devices() else "auto")


def _on_test(agenda: Agenda, run: Run | None) -> ScoredRows | None:
    if run is None or not (dataset := agenda.plan.dataset(run.config)).test:
        return None
    if (outcomes := agenda.weights.outcomes(run, "test")) is None:
        outcomes = _predictor(agenda, run).outcomes(dataset.test, dataset.problem)
        agenda.weights.save_outcomes(run, outcomes, "test")
    return outcomes


def _on_dev(agenda: Agenda, winner: Run, dataset: Dataset) -> ScoredRows | None:
    """None for a screen, which may have been fitted on dev."""
    if winner.config.data.fold_dev:
        return None
    if (stored := agenda.weights.outcomes(winner)) or not agenda.weights.has(winner):
        return stored
    return _predictor(agenda, winner).outcomes(dataset.dev, dataset.problem)


def _store_held_out(agenda: Agenda, winner: Run, folder: Path) -> None:
    """A refit has seen every row, so its thresholds come from the rows that the same recipe's other runs held out."""
    plan, dataset = agenda.plan, agenda.plan.dataset(winner.config)
    folds = [run for run in agenda.study.of_kind(Kind.CONFIRM) if run.repeats == winner.name and run.fold is not None]
    rows = [
        (winner, dataset.dev_rows),
        *((run, plan.folds[run.fold or 0][1]) for run in folds if run.name.endswith(f" of {len(plan.folds)}")),
    ]
    found = [(outcomes, held) for run, held in rows if (outcomes := agenda.weights.outcomes(run))]
    if found and not (folder / ACCEPTANCE).exists():
        known = dataset.known.take(np.concatenate([held for _, held in found]))
        for name, content in acceptance_files(
            ScoredRows.joined([part for part, _ in found]), known.targets, known.groups, dataset.problem
        ).items():
            write_file(folder / name, content)


def _doubts(agenda: Agenda) -> tuple[Split, ScoredRows] | None:
    """The best screen's rows with their leave-one-out predictions, unless those were of the latest rows only."""
    screens = agenda.study.ranked(Kind.SCREEN)
    outcomes = agenda.weights.outcomes(screens[0]) if screens else None
    if outcomes is None:
        return None
    point = screens[0].base.replace(screens[0].point)
    rows = screen_sample(agenda.plan.dataset(), point, with_dev=point.data.fold_dev).train
    return (rows, outcomes) if len(rows) == len(outcomes.losses) else None


def _gain_without_test(agenda: Agenda, choice: Choice) -> Gain | None:
    study = agenda.study
    winner, base = study.runs[choice.winner], study.base
    if base is None or base.state is not State.COMPLETE or winner.config.data.fold_dev:
        return None
    if winner is base:
        return Gain(0.0, Evidence.DEV)
    rounds = max(map(len, choice.rounds.values()), default=0)
    if rounds and (gain := Choose(agenda).contest().gain(winner.name, rounds)):
        return gain
    assert winner.score is not None and base.score is not None
    return Gain(direction(study.metric) * (winner.score - base.score), Evidence.DEV)


def _delivered(agenda: Agenda, choice: Choice) -> tuple[Choice, Run, list[str]]:
    """The model to deliver. Where the winner has none, the best candidate that has one takes its place."""
    study, winner = agenda.study, agenda.study.runs[choice.winner]
    if run := Deliver(agenda).finished_model(winner):
        return choice, run, []
    screens = [run for run in study.ranked(Kind.SCREEN) if winner.kind is Kind.FROZEN]
    run = next(filter(agenda.weights.has, [winner, *screens, *study.ranked(), *study.ranked(Kind.SCREEN)]), None)
    if run is None:
        raise WorkFailed(f"No model is left in {agenda.weights.root}. Train one: python -m tune.retrain {study.name}")
    rows = f"{run.outcome.rows:,} rows" if run.outcome and run.outcome.rows else "the train rows"
    remedy = "Raise search.time_budget" if agenda.is_over else f"Run python -m tune.retrain {study.name} --fold-dev"
    remark = f"The model is that of {run.name}, trained on {rows}: a final run did not finish. {remedy} for one."
    if run.state is State.CUT:
        remark = f"The time budget cut {run.name} short, and best_config.yaml trains it to its end. {remedy}."
    return replace(choice, winner=run.name), run, [remark]


def conclude(agenda: Agenda) -> Conclusion:
    study, weights, plan = agenda.study, agenda.weights, agenda.plan
    if (stored := study.conclusion()) and (study.folder / REPORT).exists():
        return stored
    give_up_if_all_failed(study)
    if not (choice := study.choice()):
        limit = study.settings.latency_limit
        cause = f"No model tried meets the latency limit of {limit:g} ms" if limit else "No trial completed"
        raise WorkFailed(f"{cause}. See python -m tune.results {study.name}, and change the space under a new --name.")

    dataset = plan.dataset(study.runs[choice.winner].config)
    problem, scorer = dataset.problem, metric_scorer(dataset.problem, study.metric)
    conclusion = stored or _judged(agenda, choice)
    winner = study.runs[conclusion.choice.winner]
    on_dev, view = _on_dev(agenda, winner, dataset), scored_view(study)
    importance = importances(study, view)
    if not stored:
        error = standard_error(on_dev, dataset.dev.targets, dataset.dev.groups, scorer) if on_dev else 0.0
        by_test = conclusion.gain is not None and conclusion.gain.evidence is Evidence.TEST
        by_folds = conclusion.gain is not None and conclusion.gain.evidence is Evidence.FOLDS
        judged = (
            ("test", dataset.test) if by_test else ("labelled", dataset.known) if by_folds else ("dev", dataset.dev)
        )
        closed = study.header.closed if study.header.closed and study.header.closed[0] == agenda.request else ("", "")
        advice = [closed[1], conclusion.choice.remark, *conclusion.advice, rare_class_advice(problem, *judged)]
        advice += advise(study, winner, importance, len(dataset.dev), error)
        conclusion = replace(conclusion, advice=list(filter(None, advice)))

    from tune.reporting.report import ReportRows, render_report

    shown = ReportRows(on_dev, _on_test(agenda, study.runs[conclusion.delivered]), _doubts(agenda))
    write_file(study.folder / REPORT, render_report(study, conclusion, view, importance, dataset, shown).encode())
    study.conclude(conclusion)
    weights.tidy()
    return conclusion


def _judged(agenda: Agenda, choice: Choice) -> Conclusion:
    """Also writes the scores into the delivered model's metrics.json."""
    study = agenda.study
    choice, delivered, remarks = _delivered(agenda, choice)
    winner, dataset = study.runs[choice.winner], agenda.plan.dataset(delivered.config)
    of_base = delivered if winner.is_base and winner.state is State.COMPLETE else None
    of_base = of_base or (study.base and Deliver(agenda).finished_model(study.base, scores_suffice=True))
    ours, theirs = _on_test(agenda, delivered), _on_test(agenda, of_base)
    scores, gain = {}, None
    if dataset.test:
        targets = dataset.test.targets
        found = {"test": ours, "base_test": theirs}
        scores = {key: dataset.problem.score(outcomes, targets) for key, outcomes in found.items() if outcomes}
        if ours and theirs:
            scorer = metric_scorer(dataset.problem, study.metric)
            gain = Gain.of(Difference([ours], [theirs], targets, scorer, dataset.test.groups), Evidence.TEST)
    folder = agenda.weights.folder(delivered)
    if delivered.kind is Kind.FINAL:
        _store_held_out(agenda, winner, folder)
    # A refitted model has seen dev, so its dev figures are those of the run that it repeats.
    write_metrics(folder, {"dev": winner.best.metrics if winner.best else {}, **read_metrics(folder), **scores})
    gain = gain or _gain_without_test(agenda, choice)
    return Conclusion(choice, delivered.name, gain, scores.get("test"), scores.get("base_test"), remarks)
