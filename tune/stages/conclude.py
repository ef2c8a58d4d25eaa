"""Ends a study: picks the winner, scores the test data once, and writes the advice and the report."""

from dataclasses import asdict, replace

from cls_core.models import folder as model_folder
from cls_core.models.predictor import Predictor
from cls_core.runtime.errors import WorkFailed
from cls_core.runtime.files import write_file
from cls_core.scoring.decisions import judge
from tune.execution.coordinator import give_up_if_all_failed
from tune.planning.plan import Plan
from tune.reporting.advice import advise, importances, scored_view
from tune.stages.agenda import Agenda
from tune.stages.choose import choose_winner
from tune.stages.uncertainty import standard_error
from tune.study.record import REPORT
from tune.study.runs import Conclusion


def conclude(plan: Plan, agenda: Agenda) -> Conclusion:
    study, weights = agenda.study, agenda.weights
    if (stored := study.conclusion()) and (study.folder / REPORT).exists():
        return stored
    give_up_if_all_failed(study)
    if not study.ranked():
        limit = study.settings.latency_limit
        cause = f"No model tried meets the latency limit of {limit:g} ms" if limit else "No trial completed"
        raise WorkFailed(f"{cause}. See python -m tune.results {study.name}, and change the space under a new --name.")

    conclusion = choose_winner(study, weights, plan.dataset(study.space.base))
    winner = study.trials[conclusion.winner]
    folder, dataset = weights.folder(winner), plan.dataset(winner.config)
    if not weights.has(winner):
        raise WorkFailed(
            f"{folder} was deleted. Train it again: python -m tune.retrain {study.name} --trial {winner.number}"
        )
    predictor, metrics = Predictor(folder), model_folder.read_metrics(folder)
    if dataset.test and "test" not in metrics:
        metrics["test"] = predictor.score(dataset.test).metrics
        model_folder.write_metrics(folder, metrics)

    dev, logits = dataset.dev, predictor.logits(dataset.dev.inputs)
    outcomes = judge(logits, dev.targets, dataset.labels, predictor.calibration)
    view = scored_view(study)
    importance = importances(view)
    error = standard_error(outcomes, dev.targets, dataset.labels, study.metric)
    early_ends = filter(None, map(agenda.why_closed, ("trials", "confirmations")))
    advice = [*early_ends, *advise(study, winner, importance, len(dev), error)]
    conclusion = replace(conclusion, test=metrics.get("test"), advice=advice)

    from tune.reporting.report import render_report

    confidence = predictor.outputs(logits).max(axis=1) if dataset.labels.problem == "single_label" else None
    scores = predictor.score(dev, logits)
    report = render_report(study, conclusion, view, importance, dataset, scores, outcomes, confidence)
    write_file(study.folder / REPORT, report.encode())
    study.remember("conclusion", asdict(conclusion))
    weights.tidy()
    return conclusion
