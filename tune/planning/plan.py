"""The plan: a search that has passed every check, with its data, and what follows from the two."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from cls_core.config.fields import Role
from cls_core.config.schema import RunConfig
from cls_core.data.dataset import Dataset
from cls_core.data.splitting import Fold, Partition, folds, sample_rows, sampled
from cls_core.runtime.errors import printable
from cls_core.runtime.files import digest
from cls_core.screening.variants import screen_rows
from cls_core.tasks.catalogue import task_for
from cls_core.tasks.interface import Cost
from tune.study.definition import Defined, Definition
from tune.study.recipes import ALL_ROWS
from tune.study.runs import Run, short_name
from tune.study.settings import conditions_hold
from tune.study.space import Point

Answer = TypeVar("Answer")
_FOLDS, _MOST_ROWS_FOR_FOLDS = 5, 5000
_CHECKED_ROWS = 10_000
# A smaller pool, alone or against train, is not worth a run.
_FEWEST_POOL_ROWS, _LEAST_POOL_SHARE = 100, 0.5


def data_key(config: RunConfig) -> str:
    """Equal for configs that read the same rows, whatever sample of them they use."""
    return digest({**config.values_with(Role.ROWS), **ALL_ROWS})


def for_checks(dataset: Dataset) -> Dataset:
    """Enough of its rows to tell what one costs, and whether an encoder can read them."""
    return sampled(dataset, _CHECKED_ROWS) if len(dataset.train) > _CHECKED_ROWS and dataset.columns.text else dataset


class Untimed(Exception):
    """No worker has measured the latency of this config's shape yet."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config


@dataclass(frozen=True)
class Plan(Defined):
    """Everything that the stages need and that does not change while a search runs."""

    name: str
    definition: Definition
    # By `data_key`; more than one when the space varies the text column or the training file.
    datasets: dict[str, Dataset]
    # Folders that trials read, by the value that names them in a config.
    folders: dict[str, Path] = field(default_factory=dict)
    # The run settings that the command line fixed, which the screen does not vary either.
    pinned: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    downloaded_bytes: int = 0
    # Whether the space leaves its encoders to the screen, with `model.name: screen`.
    screen_picks_encoder: bool = False
    # By `shape`, as the workers report them.
    latencies: dict[str, float] = field(default_factory=dict, init=False, repr=False)
    _answers: dict[tuple[Any, ...], Any] = field(default_factory=dict, init=False, repr=False)

    def with_base(self, changes: Mapping[str, Any]) -> "Plan":
        return replace(self, definition=replace(self.definition, base={**self.definition.base, **changes}))

    def _once(self, function: Callable[[RunConfig], Answer], name: str, config: RunConfig) -> Answer:
        """The stages ask about the same few configs many times over."""
        if (key := (name, config.model_dump_json())) not in self._answers:
            self._answers[key] = function(config)
        return self._answers[key]

    def whole_dataset(self, config: RunConfig | None = None) -> Dataset:
        """By default base's. Those of all trials have the same dev targets."""
        return self.datasets[self._once(data_key, "data", config or self.space.base)]

    def dataset(self, config: RunConfig | None = None) -> Dataset:
        """The rows that the config uses: all, or a sample."""
        return sampled(self.whole_dataset(config), *(config or self.space.base).data.sample_sizes)

    def has_fold(self, run: Run) -> bool:
        """False also for a fold out of another number of them, which an earlier start of the study asked for."""
        return run.fold is not None and run.name.endswith(f" of {len(self.folds)}")

    def rows(self, run: Run) -> Partition:
        """What the run trains on and is scored on, as indices into its dataset's known rows."""
        dataset = self.dataset(run.config)
        if run.is_screen:
            # By its point, since what it finds best may change the length that decided its sample.
            sample = self._once(partial(screen_rows, dataset), "screen", run.base.replace(run.point))
            return Partition(sample, sample[:0])
        if run.fold is not None:
            return Partition(*self.folds[run.fold])
        if run.dev_rows:
            scored = self._once(
                lambda _: sample_rows(dataset.dev, dataset.problem, run.dev_rows or 0), "dev", run.config
            )
            return Partition(Partition.of(dataset).trained, dataset.dev_rows[scored])
        return Partition.asked(dataset, run.config.data)

    def simplest(self, config: RunConfig) -> dict[str, Any]:
        """Equal for configs that train the same model."""
        return task_for(config).simplify(config, self.dataset(config)).effective()

    def cost(self, config: RunConfig) -> Cost:
        """Per row, so a sample tells it without all rows being tokenized for every encoder."""
        dataset = for_checks(self.whole_dataset(config))
        return self._once(partial(task_for(config).cost, dataset=dataset), "cost", config)

    def starts_on(self, findings: Point, starts: Sequence[Point]) -> list[Point]:
        """The start points whose `when` holds for this data and encoder, each laid over the `findings`."""
        found, dataset = [], self.whole_dataset()
        for start in starts:
            point = self.space.point_near({**findings, **start})
            width = self.cost(self.space.base.replace(point)).hidden_size
            facts = {"rows": len(dataset.train), "labels": len(dataset.problem.names), "width": width}
            facts["gpus"] = self.definition.gpus
            found += [point] if conditions_hold(start, facts) else []
        return found

    def latency(self, config: RunConfig, known: Iterable[Run]) -> float | None:
        """Milliseconds for each text, as the model would be delivered. None where the search does not count them.

        It is measured once for each shape: runs of that shape among the `known` ones have it.
        """
        if self.settings.latency is None:
            return None
        timed = {self.shape(run.config): run.latency_ms for run in known if run.latency_ms} | self.latencies
        if (shape := self.shape(config)) not in timed:
            raise Untimed(config)
        return timed[shape]

    def shape(self, config: RunConfig) -> str:
        """Equal for configs whose models are equally fast."""

        def found(config: RunConfig) -> str:
            values = list(map(self.simplest(config).get, config.keys_with(Role.SHAPE)))
            return digest([data_key(config), config.has_kernel_head, values])

        return self._once(found, "shape", config)

    @property
    def refits(self) -> bool:
        return self.dataset().dev_is_held_out if self.settings.refit is None else self.settings.refit

    @property
    def races(self) -> bool:
        """Whether trials on a sample are followed by a race on all rows, in place of folds or seeds on the sample."""
        asks_for_rounds = self.settings.folds is not None or (self.settings.confirm and self.settings.confirm.seeds)
        return bool(self.space.base.data.sample_rows and self.space.dimensions and not asks_for_rounds)

    @cached_property
    def uses_pool(self) -> bool:
        """Whether it tries the unlabelled rows by itself, as it does unless the user has settled how."""
        dataset, base = self.whole_dataset(), self.space.base
        if not dataset.pool or not dataset.problem.names or not self.space.dimensions or base.pool_rows:
            return False
        is_settled = (
            "train.self_training" in (*self.pinned, *self.space.keys) or self.pinned.get("model.head") == "linear"
        )
        rows = min(len(dataset.pool), base.flat()["train.pool_rows"])
        return not is_settled and rows >= max(_FEWEST_POOL_ROWS, _LEAST_POOL_SHARE * len(dataset.train))

    @cached_property
    def folds(self) -> list[Fold]:
        """Empty where finalists are compared on fresh seeds instead."""
        count, confirm, dataset = self.settings.folds, self.settings.confirm, self.dataset()
        if not confirm or len(self.datasets) > 1 or self.races:
            return []
        if count is None and confirm.seeds is None and dataset.dev_is_held_out:
            count = _FOLDS if len(dataset.known) < _MOST_ROWS_FOR_FOLDS else None
        return folds(dataset, count) if count else []

    @property
    def round_folds(self) -> Sequence[int | None]:
        """For each round of the choice its fold, or None for a fresh seed. A dev set of ours was the first fold."""
        seeds = [None] * self.settings.confirm.seed_count if self.settings.confirm else []
        return range(self.dataset().dev_is_held_out, len(self.folds)) or seeds

    def _stages(self) -> list[str]:
        settings, encoders, metric = self.settings, self.definition.encoders, self.metric
        lines = [f"Screen: {', '.join(map(short_name, encoders))}, frozen, by leave-one-out."] if encoders else []
        lines += [f"  {note}" for note in self.notes]
        if not self.space.dimensions:
            return [*lines, f"One run of base, scored by dev {metric}."]
        count = "" if settings.trials == "auto" else f"{settings.trials} "
        budget = f", within {settings.time_budget:g} s" if settings.time_budget else ""
        goal = f"smooth dev {metric}" if self.space.base.train.ranks_by_smooth else f"dev {metric}"
        lines.append(
            f"Tune: {count}trials{budget} for the best {goal} "
            f"(sampler {settings.sampler}, pruner {settings.pruner}); trial 0 is base."
        )
        lines += [f"  {dimension.key}: {dimension.describe()}" for dimension in self.space.dimensions]
        if self.races:
            lines.append("Race: the best trials begin on all rows, and the leader goes on. Base gets all rows too.")
        elif confirm := settings.confirm:
            rounds = f"{len(self.folds)} folds" if self.folds else f"{confirm.seed_count} fresh seeds"
            finalists = f"the best {confirm.top or 'trials'}{', the frozen model' if encoders else ''} and base"
            lines.append(f"Choose: {finalists} on up to {rounds}, while the answer is open.")
        return (
            lines + ["Pool: the chosen model again, with a head that learns from the unlabelled rows."] * self.uses_pool
        )

    def describe(self) -> str:
        notes = dict.fromkeys(note for dataset in self.datasets.values() for note in dataset.notes)
        rows = "all rows" if self.refits else "the train rows"
        scored = ", scored once on test beside base" if self.dataset().test else ""
        lines = [f"Study: {self.name}", f"Data: {self.whole_dataset().summary()}.", *(f"  {note}" for note in notes)]
        if self.space.base.data.sample_rows:
            sample = self.dataset()
            lines.append(f"  Trials see a sample, of {len(sample.train):,} train rows and {len(sample.dev):,} of dev.")
        lines += [f"Base: the winner of {earlier}."] if (earlier := self.definition.started_from) else []
        return printable("\n".join([*lines, *self._stages(), f"Deliver: the winner trained on {rows}{scored}."]))
