"""Takes a checked plan to a finished study."""

from dataclasses import dataclass
from pathlib import Path

from cls_core.config.schema import RunConfig
from cls_core.runtime.cli import say
from tune.execution.cluster import live_nodes, ray_session
from tune.execution.coordinator import Coordinator
from tune.planning.plan import Plan
from tune.planning.resources import choose_placement, this_machine
from tune.reporting.live import LiveTable
from tune.reporting.summary import summary, verdict
from tune.stages.agenda import Agenda
from tune.stages.conclude import conclude
from tune.study.record import Study, study_lock
from tune.study.runs import Run
from tune.study.weights import Weights
from tune.tracking.session import StudyTracking, tracking

_LEADERBOARD_ROWS = 20


@dataclass(frozen=True)
class SearchResult:
    name: str
    trials: list[Run]
    winner: Run
    verdict: str
    # The winner's test metrics, if there is labelled test data.
    test: dict[str, float] | None
    model_dir: Path
    # The winner as an MLflow model, if it could be logged.
    model_uri: str | None
    summary: str

    @property
    def best_config(self) -> RunConfig:
        return self.winner.config


def describe_plan(plan: Plan, address: str | None) -> str:
    """Starts nothing and writes nothing. An existing cluster is asked for its nodes."""
    study = Study.check_continues(plan.name, plan.definition())
    if address is None:
        nodes = this_machine()
    else:
        with ray_session(address):
            nodes = live_nodes()
    lines = [plan.describe(), choose_placement(plan.settings, plan.space.base.train, nodes).describe(nodes)]
    return "\n".join(lines + ([f"It continues a study with {len(study.finished())} finished trials."] if study else []))


def _run_trials(plan: Plan, agenda: Agenda, tracked: StudyTracking, address: str | None) -> None:
    study = agenda.study
    tracked.begin()
    with ray_session(address) as workers_share_files:
        from tune.execution.ray_tune import run_jobs

        nodes = live_nodes()
        placement = choose_placement(plan.settings, plan.space.base.train, nodes)
        say(placement.describe(nodes))
        if study.trials:
            say(f"Continuing after {len(study.finished())} finished trials.")
        with LiveTable(study) as table:
            run_jobs(Coordinator(plan, agenda, placement, nodes, [table, tracked]), workers_share_files)


def run_study(plan: Plan, address: str | None) -> SearchResult:
    with study_lock(plan.name):
        study = Study.open_for(plan.name, plan.definition())
        weights = Weights(study)
        agenda = Agenda(study, weights)
        weights.tidy()
        with tracking(study) as tracked:
            if agenda.has_work():
                say(plan.describe())
                _run_trials(plan, agenda, tracked, address)
            else:
                say(f"The study {plan.name} has no trials left to run. A higher --trials or time budget extends it.")
            conclusion = conclude(plan, agenda)
        return SearchResult(
            study.name,
            list(study.trials.values()),
            study.trials[conclusion.winner],
            verdict(study, conclusion),
            conclusion.test,
            weights.offered,
            tracked.model_uri,
            summary(study, _LEADERBOARD_ROWS),
        )
