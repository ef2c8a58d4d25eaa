"""Keeps a study's MLflow runs in step with the study for as long as a command works on it."""

from collections.abc import Iterator
from contextlib import contextmanager

from cls_core.runtime.cli import say
from tune.execution.coordinator import Attempt
from tune.study.record import Study
from tune.study.runs import Run
from tune.tracking.mlflow_model import log_winner
from tune.tracking.tracked_runs import all_runs, study_run, trial_run
from tune.tracking.tracker import Tracker, without_credentials

_SECONDS_TO_CATCH_UP = 30
_SECONDS_WHEN_INTERRUPTED = 5


class StudyTracking:
    def __init__(self, study: Study) -> None:
        self.study = study
        self.tracker = Tracker(study.fact("id"), study.definition["experiment"])
        self.model_uri: str | None = None

    def begin(self) -> None:
        self.tracker.put(*all_runs(self.study, "running"))

    def on_progress(self, attempt: Attempt) -> None:
        if attempt.run.seed is None and not attempt.history:
            self.tracker.put(trial_run(self.study, attempt.run))

    def on_finish(self, run: Run) -> None:
        self.tracker.put(trial_run(self.study, run), study_run(self.study, "running"))

    def on_note(self, note: str) -> None:
        """Notes are for the terminal."""

    def end(self, state: str, seconds: float) -> None:
        tracker = self.tracker
        tracker.put(*all_runs(self.study, state))
        problem = "" if tracker.close(seconds) else tracker.last_error or "it is too slow"
        if not problem and state == "complete":
            try:
                self.model_uri = log_winner(self.study, tracker)
            except Exception as error:  # whatever the store raises, the study itself is safe
                problem = tracker.describe_error(error)
        if problem:
            say(
                f"MLflow at {without_credentials(tracker.uri, tracker.uri)} is not up to date ({problem}). "
                "Nothing is lost: the same search command sends the rest."
            )


@contextmanager
def tracking(study: Study) -> Iterator[StudyTracking]:
    tracked = StudyTracking(study)
    try:
        yield tracked
    except BaseException as error:
        tracked.end("interrupted" if isinstance(error, KeyboardInterrupt) else "failed", _SECONDS_WHEN_INTERRUPTED)
        raise
    tracked.end("complete" if study.conclusion() else "interrupted", _SECONDS_TO_CATCH_UP)
