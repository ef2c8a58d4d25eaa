"""The winner on all rows, and base treated alike, so that test can tell the two apart."""

from cls_core.scoring.problem import Calibration
from cls_core.tasks.saved_model import read_description
from tune.planning.plan import ALL_ROWS
from tune.stages.agenda import Stage
from tune.study.files import Weights
from tune.study.recipes import on_all_rows
from tune.study.record import Study
from tune.study.runs import Kind, Run, State


def calibrations_of(candidate: Run, study: Study) -> list[Calibration]:
    """Of its own run and of those that confirmed it. Format 1 kept a calibration only with the model."""
    runs = [candidate, *(run for run in study.of_kind(Kind.CONFIRM) if run.repeats == candidate.name)]
    found = [run.outcome.calibration for run in runs if run.outcome and run.outcome.calibration]
    weights = Weights(study)
    return found or ([read_description(weights.folder(candidate)).calibration] if weights.has(candidate) else [])


class Deliver(Stage):
    """Trains a final run only where no run so far has the model that is wanted."""

    kinds = (Kind.FINAL,)

    def _final(self, candidate: Run) -> Run:
        name, point = f"final {candidate.name}", candidate.settings
        if self.plan.refits:
            dataset = self.plan.dataset(candidate.config)
            name = f"{name} on all rows"
            point = on_all_rows(
                candidate,
                calibrations_of(candidate, self.study),
                len(dataset.known) / len(dataset.train),
                self.plan.dataset(candidate.config.replace(ALL_ROWS)).known.fingerprint,
            )
        point = {**point, **ALL_ROWS} if self.plan.samples else point
        return Run(Kind.FINAL, name, candidate.base, point, repeats=candidate.name, latency_ms=candidate.latency_ms)

    def finished_model(self, candidate: Run, scores_suffice: bool = False) -> Run | None:
        """The complete run that trained the candidate's config on all the rows that a delivered model should see."""
        dataset = self.plan.dataset((wanted := self._final(candidate)).config)
        rows = len(dataset.known if self.plan.refits else dataset.train)
        screens = [run for run in self.study.of_kind(Kind.SCREEN) if run.outcome and run.outcome.rows == rows]
        same = [run for run in (candidate, *screens) if run.config == wanted.config]
        same = [run for run in same if run.kind is not Kind.SCREEN or run in screens]
        for run in filter(None, [*same, self.study.runs.get(wanted.name)]):
            is_kept = self.weights.has(run) or (scores_suffice and self.weights.outcomes(run, "test") is not None)
            if run.state is State.COMPLETE and is_kept:
                return run
        return None

    def _missing(self, candidate: Run | None, scores_suffice: bool = False) -> Run | None:
        if candidate is None or candidate.state is not State.COMPLETE or self.finished_model(candidate, scores_suffice):
            return None
        run = self._final(candidate)
        earlier = self.study.runs.get(run.name)
        return run if earlier is None or earlier.state is State.COMPLETE else None

    def next_run(self, settled: bool) -> Run | None:
        study, choice = self.study, self.study.choice()
        if study.conclusion() or self.agenda.is_over:
            return None
        if settled and choice and (run := self._missing(study.runs[choice.winner])):
            return run
        # Base's run depends on no choice, so it fills a slot that the other stages leave idle.
        return self._missing(study.base, scores_suffice=True) if self.plan.dataset().test else None
