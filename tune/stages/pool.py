"""Do the unlabelled rows help? The chosen model again, with a head that has learnt from the pool too."""

from collections.abc import Iterator
from dataclasses import replace

from tune.stages.agenda import Stage
from tune.study.runs import Policy, Run
from tune.study.space import Point

# A row that the model labelled itself weighs this much against one of the user's.
_WEIGHT = 0.1
# The most that there is time for is taken. Fewer than the last gain little.
_SIZES = (5000, 3000, 2000, 1000)
_FEWEST_ROUNDS = 2
_SCHEDULE = ("train.max_steps", "train.warmup", "train.hold")


class UsePool(Stage):
    """Its run opens the choice again, and must win on held-out rows like any other: on folds, or in a race on dev."""

    kinds = ()

    def _with_pool(self, run: Run) -> Iterator[Point]:
        """Its settings for each size of the pool, the largest first."""
        most = min(len(self.plan.whole_dataset().pool or ()), self.plan.space.base.flat()["train.pool_rows"])
        for rows in dict.fromkeys(min(size, most) for size in (most, *_SIZES)):
            yield {**run.settings, "model.head": "kernel", "train.self_training": _WEIGHT, "train.pool_rows": rows}

    def _fits(self, run: Run, times: float) -> bool:
        budget = self.budget
        return budget.seconds + times * budget.needs(run) + budget.for_test(run.config) <= budget.planned_with_pool

    def _candidates(self, chosen: Run) -> Iterator[Run]:
        """The frozen model stands in where the chosen one is too slow."""
        study, budget = self.study, self.budget
        for plain in (chosen, *study.ranked(study.of_kind("frozen"))[:1]):
            name, policy = f"pool {plain.name}", Policy(may_win=True, keeps_weights="if_best")
            if name in study.runs:
                return
            # A tuned encoder reads the pool again in a few rounds and in the final run, and a frozen one only once.
            times = (
                2 + min(len(self.plan.round_folds), _FEWEST_ROUNDS) / budget.slots if plain.config.takes_steps else 1
            )
            runs = (Run("pool", name, plain.base, point, policy) for point in self._with_pool(plain))
            if plain.policy.may_win and (run := next((run for run in runs if self._fits(run, times)), None)):
                yield replace(run, latency_ms=self.plan.latency(run.config, study.candidates))

    def _finals(self) -> Iterator[Run]:
        """A sample would flatter the pool, so it is tried on the race's best model of all rows."""
        study = self.study
        for final in study.ranked(self.delivery.finals())[:1] if not study.unfinished() else ():
            candidate, schedule = (
                study.runs[str(final.repeats)],
                {k: final.point[k] for k in _SCHEDULE if k in final.point},
            )
            runs = (
                self.delivery.final_run(replace(candidate, point=point), schedule)
                for point in self._with_pool(candidate)
            )
            runs = (replace(run, name=f"{final.name}, with the pool", slots=final.slots) for run in runs)
            is_new = not final.config.pool_rows and f"{final.name}, with the pool" not in study.runs
            yield from (run for run in runs if is_new and not candidate.is_base and self._fits(run, 1))

    def next_step(self, settled: bool) -> Run | None:
        study, choice = self.study, self.study.choice()
        if not (settled and choice and self.plan.uses_pool) or study.conclusion() or self.budget.is_over:
            return None
        if self.plan.races:
            return next(self._finals(), None)
        return None if (chosen := study.runs[choice.winner]).config.pool_rows else next(self._candidates(chosen), None)
