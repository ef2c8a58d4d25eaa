"""A study as the terminal shows it, finished or not."""

import shlex
from collections import Counter

from cls_core.runtime.errors import printable
from cls_core.runtime.terminal import format_baseline, format_metrics, format_table
from tune import delivery
from tune.reporting.tables import encoder_table, front_table, leaderboard, race_table, rounds_table
from tune.reporting.verdict import verdict, why_it_won
from tune.study.record import REPORT, STUDIES, Study, is_running
from tune.study.runs import Conclusion, State


def _ending(study: Study, conclusion: Conclusion) -> list[str]:
    folder, sections = STUDIES / study.name, []
    if (rounds := rounds_table(study, conclusion.choice))[1]:
        sections.append(f"Finalists, on further folds or seeds:\n{format_table(*rounds)}")
    lines = [f"Verdict: {verdict(study, conclusion)}", *filter(None, [why_it_won(study, conclusion)])]
    lines += [f"Test, scored once: {format_metrics(conclusion.test)}"] if conclusion.test else []
    if conclusion.base_test and conclusion.base_test != conclusion.test:
        lines.append(f"Base on test: {format_metrics(conclusion.base_test)}")
    if conclusion.baseline:
        lines.append(f"On {'test' if conclusion.test else 'dev'}, {format_baseline(conclusion.baseline)}")
    sections.append("\n".join(lines))
    if conclusion.advice:
        sections.append("\n".join(["Advice:", *(f"  - {line}" for line in conclusion.advice)]))
    commands = [f"clstune predict {shlex.quote(str(folder / 'model'))} FILE"]
    commands += [f"clstune retrain {study.name}", "mlflow ui"]
    return [*sections, "\n  ".join([f"Report: {folder / REPORT}\nNext:", *commands])]


def summary(study: Study, most: int | None = None) -> str:
    conclusion, states = study.conclusion(), Counter(trial.state for trial in study.finished())
    counts = ", ".join(f"{states[state]} {state}" for state in State if state in states)
    titles, rows = leaderboard(study, most, delivery.winner(study), conclusion is not None)
    table = f"\n{format_table(titles, rows)}" if rows else ""
    sections = [f"Study {study.name}: {counts or 'no trial has finished'}{table}"]
    failures = (study.traceback_path(run) for run in study.runs.values() if run.state is State.FAILED)
    if tracebacks := [path for path in failures if path.exists()]:
        sections[0] += f"\nThe tracebacks of {len(tracebacks)} failed run(s) are in {tracebacks[0].parent}."
    if study.screens:
        sections.append(f"Encoders, frozen and scored by leave-one-out:\n{format_table(*encoder_table(study))}")
    if (race := race_table(study))[1]:
        sections.append(f"On all rows, after trials on {study.space.base.data.sample_rows:,}:\n{format_table(*race)}")
    if study.settings.latency:
        sections.append(f"Front of score against latency:\n{format_table(*front_table(study))}")
    if conclusion:
        sections += _ending(study, conclusion)
    else:
        offered = f" The best model so far is in {STUDIES / study.name / 'model'}." if delivery.winner(study) else ""
        state = "is running" if is_running(study.name) else "is not finished; its search command continues it"
        sections.append(f"The study {state}.{offered}")
    return printable("\n\n".join(sections))
