"""Which encoders, layers, pooling and length suit this data? One frozen pass of each encoder answers that."""

from cls_core.runtime.files import digest
from cls_core.screening.variants import FROZEN, screen_sample
from tune.planning.latency import latency_of
from tune.stages.agenda import Stage
from tune.study.runs import Kind, Run, short_name


class Screen(Stage):
    """Screens every encoder, and then trains the best one's head as a finalist."""

    kinds = (Kind.SCREEN,)

    def _label(self, encoder: str) -> str:
        shorts = list(map(short_name, self.study.definition.encoders))
        short = short_name(encoder)
        return (
            short
            if shorts.count(short) == 1
            else f"{short} {digest(self.study.definition.encoders.index(encoder))[:4]}"
        )

    def _run(self, kind: Kind, point: dict[str, object]) -> Run | None:
        name, base = f"{kind} {self._label(str(point['model.name']))}", self.study.space.base
        if name in self.study.runs:
            return None
        return Run(kind, name, base, point, latency_ms=latency_of(base.replace(point), self.plan, self.study))

    def _seconds(self, screen: Run) -> float:
        sample = screen_sample(self.plan.dataset(), screen.config, with_dev=self.plan.refits)
        return self.agenda.estimate(screen.config, len(sample.train))

    def _can_finish(self, screen: Run) -> bool:
        return not self.study.settings.time_budget or self.agenda.allows(self._seconds(screen))

    def next_run(self, settled: bool) -> Run | None:
        if self.agenda.is_over and self.study.runs:
            return None
        # Where the winner is refitted, the screen's model is that refit already, if its sample is all the rows.
        frozen = {**FROZEN, "data.fold_dev": self.plan.refits}
        runs = (self._run(Kind.SCREEN, {"model.name": name, **frozen}) for name in self.study.definition.encoders)
        if waiting := list(filter(None, runs)):
            return next(filter(self._can_finish, waiting), None) or min(waiting, key=self._seconds)
        if any(run.kind is Kind.SCREEN for run in self.study.unfinished()):
            return None
        for screen in self.study.ranked(Kind.SCREEN):
            point = {**screen.settings, "data.fold_dev": False}
            assert screen.outcome is not None
            is_cached = screen.outcome.rows >= len(self.plan.dataset().train)
            run = self._run(Kind.FROZEN, point)
            if run is None or is_cached or self.agenda.allows(self.agenda.estimate(run.config)):
                return run
        return None
