"""The story of a study, from a checked plan to a model. To add a stage, write its module and list it here."""

from collections.abc import Sequence

from cls_core.runtime.cli import say
from cls_core.runtime.files import remove
from tune.conclusion import conclude
from tune.execution.coordinator import Coordinator, Listener
from tune.execution.executors import Executor, nodes_of
from tune.planning.budget import Budget
from tune.planning.plan import Plan
from tune.reporting.live import LiveTable
from tune.reporting.result import SearchResult
from tune.stages.agenda import Agenda
from tune.stages.choose import Choose
from tune.stages.deliver import Deliver, ScoreOnTest
from tune.stages.pool import UsePool
from tune.stages.race import Race, Yardstick
from tune.stages.sampled_trials import TuneOnSample
from tune.stages.screen import Screen
from tune.stages.trials import Tune
from tune.study.record import Study, study_lock
from tune.tracking.session import tracking

STAGES = (
    Screen,  # Which encoders, layers, pooling and length suit this data?
    Yardstick,  # Where trials see a sample: base on all rows, beside them.
    Tune,  # Which values train the best model? Optuna's trials, on the screen's shortlist.
    TuneOnSample,  # The same, where all rows would take too long.
    Race,  # Where trials saw a sample: the best begin on all rows, and the leader goes on.
    Choose,  # Without a race: which finalist is really best? Folds or seeds, while the answer is open.
    UsePool,  # Where there are unlabelled rows: does the chosen model gain from them?
    Deliver,  # The winner on all rows, and base likewise.
    ScoreOnTest,  # Both models, once.
)


def run_study(plan: Plan, executor: Executor) -> SearchResult:
    """Starts, continues, extends or just returns the study, as its record requires."""
    with study_lock(plan.name):
        study = Study.open_for(plan.name, plan.definition)
        agenda = Agenda(plan, study, Budget(plan, study, executor.clock), STAGES)
        agenda.delivery.tidy()
        with tracking(study) as tracked:
            if study.unfinished() or agenda.decide():
                say(plan.describe())
                tracked.begin()
                with (table := LiveTable(study)).shown():
                    run_stages(agenda, executor, [table, tracked])
            else:
                say(f"The study {plan.name} has no trials left to run. A higher --trials or time budget extends it.")
            conclusion = conclude(agenda)
        return SearchResult(study, conclusion, tracked.model_uri, tracked.table_url)


def run_stages(agenda: Agenda, executor: Executor, listeners: Sequence[Listener]) -> None:
    """Until no stage has a run left."""
    cache = agenda.study.folder / ".cache"
    try:
        with executor.session() as nodes:
            agenda.budget.forms_groups = executor.forms_groups
            coordinator = Coordinator(agenda, nodes, listeners, executor.is_local)
            for listener in listeners:
                listener.on_note(agenda.budget.describe())
            executor.run(coordinator, cache)
            # The deadline may have ended the runs before the choice was made.
            agenda.decide()
    finally:
        remove(cache)


def dry_run(plan: Plan, executor: Executor) -> str:
    """The plan and its estimate. It writes nothing and starts nothing, but asks an existing cluster for its nodes."""
    budget = Budget(plan, Study.check_continues(plan.name, plan.definition))
    budget.forms_groups = executor.forms_groups
    budget.use(nodes_of(executor), executor.is_local)
    return f"{plan.describe()}\n{budget.describe()}"
