"""What a run will take: a guess from its work, which the workers' own timings correct."""

from collections.abc import Mapping
from statistics import median

from cls_core.config.schema import RunConfig
from cls_core.tasks.interface import passes
from tune.planning.plan import Plan
from tune.planning.resources import Placement
from tune.study.runs import Run

# Multiplications per second. One core with bf16 was measured, and the GPU's is a guess.
CORE_SPEED, GPU_SPEED = 1e11, 1e13
# Speed grows as this power of the threads: a second core was measured to add 60%.
THREAD_SCALING = 0.68
# However small the network, with its share of the evaluations. On a graph or a GPU this is most of the time.
SECONDS_PER_STEP = 0.06
# To set a run up, load its encoder and send its model, whatever the data.
SECONDS_PER_RUN, SECONDS_PER_PARAMETER = 0.5, 3e-8


class CostModel:
    """It reads the study's own runs, so a restart forgets no timing."""

    def __init__(self, plan: Plan, runs: Mapping[str, Run], placement: Placement) -> None:
        self.plan, self.runs, self.placement = plan, runs, placement
        self._slowness: dict[str, float] = {}

    def guess(self, config: RunConfig, rows: int, slots: int = 1) -> float:
        """Seconds, before anything has been timed."""
        cost, placement, train = self.plan.cost(config), self.placement, config.train
        speed = GPU_SPEED if placement.gpu else CORE_SPEED * (max(placement.cpu, 1) * slots) ** THREAD_SCALING
        steps = passes(config, rows) * rows / (train.batch_size or rows) if config.takes_steps else 0
        fixed = SECONDS_PER_RUN + SECONDS_PER_PARAMETER * cost.parameters
        return fixed + SECONDS_PER_STEP * steps + cost.training_work_per_row * rows / speed

    def _timed(self) -> list[tuple[Run, float]]:
        """Each run that tells how much slower than guessed the workers are, with that factor."""
        found = []
        for run in self.runs.values():
            # A frozen model's features come from a cache, and a continued run did only some of its steps.
            is_telling = (run.is_screen or run.config.takes_steps) and not run.continues
            if run.outcome and run.best and run.rows and is_telling:
                if run.name not in self._slowness:
                    done = run.config.replace({"train.stop_epoch": run.outcome.history[-1].epoch})
                    self._slowness[run.name] = run.seconds / self.guess(done, run.rows, run.slots)
                found.append((run, self._slowness[run.name]))
        return found

    def slowness(self) -> float:
        """Of the workers. Small encoders make less of a processor than large ones, so the quickest run tells it."""
        return min((factor for _, factor in self._timed()), default=1)

    def seconds(self, config: RunConfig, rows: int, slots: int = 1) -> float:
        """The guess, corrected by the timed runs that are most like this one."""
        same_encoder = [pair for pair in self._timed() if pair[0].encoder == getattr(config.model, "name", None)]
        alike = [pair for pair in same_encoder if pair[0].config.takes_steps == config.takes_steps] or same_encoder
        return (median(factor for _, factor in alike) if alike else self.slowness()) * self.guess(config, rows, slots)
