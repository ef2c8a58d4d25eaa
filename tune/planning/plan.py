"""The plan: a search that has passed every check, with its data, and what follows from the two."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from cls_core.config.fields import Role
from cls_core.config.schema import RunConfig
from cls_core.data.dataset import Dataset
from cls_core.data.splitting import Fold, folds
from cls_core.runtime.device import choose_device, native_precision
from cls_core.runtime.errors import printable
from cls_core.runtime.files import digest
from cls_core.tasks.catalogue import task_for
from cls_core.tasks.interface import Cost, passes
from tune.planning.resources import Node, Placement
from tune.study.definition import Defined, Definition
from tune.study.runs import short_name

ALL_ROWS = {"data.sample_rows": None}
_FOLDS, _MOST_ROWS_FOR_FOLDS = 5, 5000
# `trials: auto` allows this many seconds for each square root of the data's size in characters, within limits.
_SECONDS_PER_ROOT, _SECONDS_RANGE = 1.0, (120, 780)
_SLOWDOWN_WITHOUT_BF16 = 2.5
# Where trials see a sample, it allows this many trainings of base on all rows beside that.
_BASE_TRAININGS_FOR_DELIVERY = 1.25
# A search that starts from an earlier one has less left to find.
_SHARE_AFTER_A_STUDY = 0.5
# Multiplications per second of one core with bf16, until runs have been timed.
_GUESSED_SPEED = 1e11
# However small the network, with its share of the evaluations. On a graph this is nearly all of the time.
_SECONDS_PER_STEP = 0.06
# A worker's libraries; and for each trained weight, itself, its gradient, Adam's two moments and a copy.
_WORKER_BYTES, _BYTES_PER_TRAINED_WEIGHT = 800e6, 20


def data_key(config: RunConfig) -> str:
    """Equal for configs that read the same rows."""
    return digest(config.values_with(Role.ROWS))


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

    def dataset(self, config: RunConfig | None = None) -> Dataset:
        """By default base's. Those of all trials have the same dev targets."""
        return self.datasets[data_key(config or self.space.base)]

    @property
    def samples(self) -> bool:
        """Whether the trials see only a part of the rows."""
        return self.space.base.data.sample_rows is not None

    @property
    def whole_dataset(self) -> Dataset:
        return self.dataset(self.space.base.replace(ALL_ROWS))

    def simplest(self, config: RunConfig) -> dict[str, Any]:
        """Equal for configs that train the same model."""
        return task_for(config).simplify(config, self.dataset(config)).effective()

    def cost(self, config: RunConfig) -> Cost:
        """Per row, so a sample tells it without all rows being tokenized for every encoder."""
        return task_for(config).cost(config, self.dataset(None if self.samples else config))

    @property
    def refits(self) -> bool:
        return self.dataset().dev_is_held_out if self.settings.refit is None else self.settings.refit

    @cached_property
    def fold_count(self) -> int:
        """0 where finalists are compared on fresh seeds instead."""
        asked, confirm, dataset = self.settings.folds, self.settings.confirm, self.dataset()
        is_small = dataset.dev_is_held_out and len(dataset.known) < _MOST_ROWS_FOR_FOLDS
        if not confirm or len(self.datasets) > 1:
            return 0
        return int(asked) if asked is not None else _FOLDS * (is_small and confirm.seeds is None)

    @cached_property
    def folds(self) -> list[Fold]:
        return folds(self.dataset(), self.fold_count) if self.fold_count else []

    @cached_property
    def _slowdown(self) -> float:
        device = choose_device("auto")
        return _SLOWDOWN_WITHOUT_BF16 if device.type == "cpu" and native_precision(device) == "fp32" else 1

    @property
    def guessed_speed(self) -> float:
        return _GUESSED_SPEED / self._slowdown

    @cached_property
    def usual_seconds(self) -> float:
        """How long a search of this data may take when nobody has said."""
        known = self.dataset().known
        sample = range(0, len(known), max(1, len(known) // 1000))
        size = len(known) * sum(min(len(known.inputs.describe(row).encode()), 1000) for row in sample) / len(sample)
        seconds = self._slowdown * min(max(_SECONDS_PER_ROOT * size**0.5, _SECONDS_RANGE[0]), _SECONDS_RANGE[1])
        if self.samples:
            work = self.cost(self.space.base).training_work_per_row * len(self.whole_dataset.known)
            seconds += _BASE_TRAININGS_FOR_DELIVERY * work / self.guessed_speed
        return seconds * (_SHARE_AFTER_A_STUDY if self.definition.started_from else 1)

    @property
    def allowance(self) -> float | None:
        """The seconds that the stages plan for. Unlike a time budget, it ends only a trial that would overrun it."""
        return self.settings.time_budget or (self.usual_seconds if self.settings.trials == "auto" else None)

    def _stages(self) -> list[str]:
        settings, encoders, metric = self.settings, self.definition.encoders, self.metric
        lines = [f"Screen: {', '.join(map(short_name, encoders))}, frozen, by leave-one-out."] if encoders else []
        lines += [f"  {note}" for note in self.notes]
        if not self.space.dimensions:
            return [*lines, f"One run of base, scored by dev {metric}."]
        count = f"up to {settings.most_trials}" if settings.trials == "auto" else settings.trials
        budget = f", within {settings.time_budget:g} s" if settings.time_budget else ""
        goal = f"smooth dev {metric}" if self.space.base.train.ranks_by_smooth else f"dev {metric}"
        lines.append(
            f"Tune: {count} trials{budget} for the best {goal} "
            f"(sampler {settings.sampler}, pruner {settings.pruner}); trial 0 is base."
        )
        lines += [f"  {dimension.key}: {dimension.describe()}" for dimension in self.space.dimensions]
        if confirm := settings.confirm:
            rounds = f"{len(self.folds)} folds" if self.folds else f"{confirm.seed_count} fresh seeds"
            finalists = f"the best {confirm.top}{', the frozen model' if encoders else ''} and base"
            lines.append(f"Choose: {finalists} on up to {rounds}, while the answer is open.")
        return lines

    def _estimates(self, slots: int) -> str:
        base = self.space.base
        starts = map(self.space.point_near, self.settings.start)
        points = [{}, *({"model.name": name} for name in self.definition.encoders), *starts]
        configs, rows = list(map(base.replace, points)), len(self.dataset().train)
        costs = list(map(self.cost, configs))
        work = fmean(cost.training_work_per_row for cost in costs) * rows
        steps = fmean(passes(config, rows) * rows / (config.train.batch_size or rows) for config in configs)
        one_run = work / self.guessed_speed + _SECONDS_PER_STEP * steps
        seconds = self.allowance or 20 + one_run * (self.settings.most_trials / max(slots, 1) + 2)
        memory = _WORKER_BYTES + max(4 * c.parameters + _BYTES_PER_TRAINED_WEIGHT * c.trained_parameters for c in costs)
        downloads = (
            f"{self.downloaded_bytes / 1e6:,.0f} MB downloaded" if self.downloaded_bytes else "nothing to download"
        )
        minutes = f"{seconds / 60:.0f}" if seconds >= 600 else f"{seconds / 60:.1f}"
        return f"Estimate: about {minutes} min on CPUs, {memory / 1e9:.1f} GB for each trial, {downloads}."

    def describe(self) -> str:
        notes = dict.fromkeys(note for dataset in self.datasets.values() for note in dataset.notes)
        rows = "all rows" if self.refits else "the train rows"
        scored = ", scored once on test beside base" if self.dataset().test else ""
        lines = [f"Study: {self.name}", f"Data: {self.whole_dataset.summary()}.", *(f"  {note}" for note in notes)]
        lines += [f"  Trials see a sample: {self.dataset().summary()}."] if self.samples else []
        lines += [f"Base: the winner of {earlier}."] if (earlier := self.definition.started_from) else []
        return printable("\n".join([*lines, *self._stages(), f"Deliver: the winner trained on {rows}{scored}."]))

    def describe_resources(self, placement: Placement, nodes: Sequence[Node]) -> str:
        return f"{placement.describe(nodes)}\n{self._estimates(placement.slots(nodes))}"
