"""Ends a study: scores the delivered model and base on test, once, and writes the advice and the report."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from cls_core.data.dataset import Dataset, Split
from cls_core.runtime.errors import InputError, WorkFailed
from cls_core.runtime.files import write_file
from cls_core.scoring.metrics import direction
from cls_core.scoring.problem import ScoredRows
from cls_core.scoring.uncertainty import Gain, metric_scorer, standard_error
from tune.comparison import against_earlier
from tune.delivery import scored_on_dev
from tune.execution.coordinator import give_up_if_all_failed
from tune.execution.errands import settle
from tune.reporting.advice import (
    advise,
    importances,
    more_labels_advice,
    rare_class_advice,
    short_base_advice,
    untuned_encoder_advice,
)
from tune.stages.agenda import Agenda, Errand
from tune.stages.choose import Choose
from tune.stages.race import Race
from tune.study.record import REPORT, SHARED_REPORT, Study
from tune.study.runs import Conclusion, Evidence, Run, State

Scored = tuple[Split, ScoredRows]


def _on_test(agenda: Agenda, run: Run) -> ScoredRows:
    """A worker has scored it, unless the deadline or a failure came between."""
    if not agenda.delivery.files.has_predictions(run, "test"):
        settle(Errand(run.name, run, agenda.budget.pooled_slots), agenda)
    found = agenda.delivery.files.predictions(run, "test")
    assert found is not None
    return found


def _scored_rows(agenda: Agenda, winner: Run, delivered: Run) -> dict[str, Scored]:
    """Those of dev and test, and the best screen's with their leave-one-out predictions, as far as there are any."""
    study, files, dataset = agenda.study, agenda.delivery.files, agenda.plan.dataset(winner.config)
    found = {"test": (dataset.test, _on_test(agenda, delivered))} if dataset.test else {}
    if not winner.is_screen and (held := files.predictions(winner)):
        found["dev"] = dataset.dev, held
    for screen in study.ranked(study.screens)[:1]:
        rows = agenda.plan.dataset(screen.config).known.take(agenda.plan.rows(screen).trained)
        # Of rows with dates, only the latest were predicted.
        if (left_out := files.predictions(screen)) and len(left_out.losses) == len(rows):
            found["left_out"] = rows, left_out
    return found


def _with_gain_on_dev(agenda: Agenda, found: Conclusion) -> Conclusion:
    """Where test cannot compare the two, their runs on the same dev rows, folds or seeds do."""
    study = agenda.study
    winner, base = scored_on_dev(study, found)
    if base is None or {base.state, winner.state} != {State.COMPLETE} or winner.is_screen:
        return found
    if agenda.plan.races and winner.repeats:
        finals = Race(agenda).contest([base, winner])
        difference = finals.difference(winner.name, base.name, [0], finals.scorer)
        return replace(found, gain=difference.judged(len(agenda.delivery.finals()) - 1))
    rounds = max(map(len, found.choice.rounds.values()), default=0)
    if rounds and winner is not base and winner.name in (contest := Choose(agenda).contest()).costs:
        evidence = Evidence.FOLDS if contest.has_folds else Evidence.SEEDS
        if gain := contest.gain(winner.name, rounds):
            return replace(found, gain=gain, evidence=evidence)
    return replace(found, gain=Gain(direction(study.metric) * ((winner.score or 0) - (base.score or 0))))


def _with_earlier(study: Study, found: Conclusion, dataset: Dataset, shown: Mapping[str, Scored]) -> Conclusion:
    """On test or, without it, on dev as the winner predicted it before any refit."""
    name = "test" if "test" in shown else "dev"
    if not study.definition.started_from or name not in shown or not dataset.columns.text:
        return found
    try:
        found = replace(found, earlier=against_earlier(study, dataset, name, *shown[name]), earlier_split=name)
        remark = "Dev picked the winner, which flatters it against the earlier model. Set data.test_fraction." * (
            name == "dev"
        )
    except InputError as error:
        remark = f"The model of {study.definition.started_from} is not compared: {error}"
    return replace(found, advice=[*found.advice, remark])


def judge(agenda: Agenda, on_test: Callable[[Run], ScoredRows]) -> Conclusion:
    """The conclusion, as yet without most of its advice. `on_test` gives a run's predictions there."""
    study = agenda.study
    give_up_if_all_failed(study)
    if not (choice := study.choice()):
        limit = study.settings.latency_limit
        cause = f"No model tried meets the latency limit of {limit:g} ms" if limit else "No trial completed"
        raise WorkFailed(f"{cause}. See clstune results {study.name}, and change the space under a new --name.")
    found = agenda.delivery.conclusion(choice, on_test)
    return found if found.gain else _with_gain_on_dev(agenda, found)


def conclude(agenda: Agenda) -> Conclusion:
    study = agenda.study
    if (stored := study.conclusion()) and all((study.folder / name).exists() for name in (REPORT, SHARED_REPORT)):
        return stored
    conclusion = stored or judge(agenda, partial(_on_test, agenda))
    winner, (on_dev, _) = study.runs[conclusion.winner], scored_on_dev(study, conclusion)
    dataset, importance = agenda.plan.dataset(on_dev.config), importances(study)
    shown = _scored_rows(agenda, on_dev, study.runs[conclusion.delivered])
    if not stored:
        conclusion = _with_earlier(study, conclusion, dataset, shown)
        dev, scorer = dataset.dev, metric_scorer(dataset.problem, study.metric)
        error = standard_error(shown["dev"][1], dev.targets, dev.groups, scorer) if "dev" in shown else 0.0
        rows = {Evidence.TEST: ("test", dataset.test), Evidence.FOLDS: ("labelled", dataset.known)}
        advice = [study.header.closed, conclusion.choice.remark, *conclusion.advice, untuned_encoder_advice(study)]
        advice += [short_base_advice(study, conclusion), more_labels_advice(study, conclusion)]
        advice.append(rare_class_advice(dataset.problem, *rows.get(conclusion.evidence, ("dev", dev))))
        advice += advise(study, winner, importance, len(dev), error)
        conclusion = replace(conclusion, advice=list(filter(None, advice)))

    from tune.reporting.report import render_reports

    pace = agenda.budget.costs.seconds_to_predict(study.runs[conclusion.delivered].config, rows=1, slots=1)
    own, shared = render_reports(study, conclusion, importance, dataset, shown, pace)
    write_file(study.folder / SHARED_REPORT, shared.encode())
    write_file(study.folder / REPORT, own.encode())
    study.conclude(conclusion)
    agenda.delivery.tidy()
    return conclusion
