"""The story of a study, from a checked plan to a model. To add a stage, write its module and list it here."""

from cls_core.runtime.cli import say
from cls_core.runtime.files import remove
from tune.conclusion import conclude
from tune.execution.coordinator import Coordinator, Listener
from tune.execution.executors import Executor
from tune.planning.plan import Plan
from tune.planning.resources import choose_placement
from tune.reporting.live import LiveTable
from tune.reporting.result import SearchResult
from tune.stages.agenda import Agenda
from tune.stages.choose import Choose
from tune.stages.deliver import Deliver
from tune.stages.screen import Screen
from tune.stages.trials import Tune
from tune.study.record import Study, study_lock
from tune.tracking.session import tracking

STAGES = (
    Screen,  # Which encoders, layers, pooling and length suit this data?
    Tune,  # Which values train the best model? Optuna's trials, on the screen's shortlist.
    Choose,  # Which finalist is really best? Folds or seeds, while the answer is open.
    Deliver,  # The winner on all rows, and base likewise.
)


def run_study(plan: Plan, executor: Executor) -> SearchResult:
    """Starts, continues, extends or just returns the study, as its record requires."""
    with study_lock(plan.name):
        study = Study.open_for(plan.name, plan.definition)
        agenda = Agenda(plan, study, STAGES)
        agenda.weights.tidy()
        with tracking(study) as tracked:
            if agenda.has_work():
                say(plan.describe())
                tracked.begin()
                _run_stages(agenda, executor, tracked)
            else:
                say(f"The study {plan.name} has no trials left to run. A higher --trials or time budget extends it.")
            conclusion = conclude(agenda)
        return SearchResult.of(study, conclusion, tracked.model_uri, tracked.table_url)


def _run_stages(agenda: Agenda, executor: Executor, tracked: Listener) -> None:
    plan, study, cache = agenda.plan, agenda.study, agenda.study.folder / ".cache"
    try:
        with executor.session() as nodes:
            placement = choose_placement(plan.settings, plan.space.base.train, nodes)
            say(plan.describe_resources(placement, nodes))
            if study.finished():
                say(f"Continuing after {len(study.finished())} finished trials.")
            with LiveTable(study) as table:
                executor.run(Coordinator(agenda, placement, nodes, [table, tracked], executor.is_local), cache)
    finally:
        remove(cache)
