"""Finds a config's task. Outside this module and the tasks' own packages, nothing asks which task it is."""

from collections.abc import Sequence
from typing import Any

from cls_core.config.schema import RunConfig
from cls_core.data.dataset import Dataset
from cls_core.runtime.errors import Problems
from cls_core.tasks.interface import Task


def task_for(config: RunConfig) -> Task[Any, Any]:
    # Imported on demand, since each brings its own part of transformers.
    if config.task == "graph":
        from cls_core.tasks.graph.task import GraphTask

        return GraphTask()
    from cls_core.tasks.text.task import TextTask

    return TextTask()


def read_dataset(config: RunConfig) -> Dataset:
    return task_for(config).read_dataset(config)


def prepare_dataset(dataset: Dataset, configs: Sequence[RunConfig]) -> Dataset:
    """Every check that needs both the data and the configs. Training can start after it."""
    problems = Problems()
    for config in configs:
        with problems.collect():
            dataset.problem.check(config.train)
    if not configs[0].takes_steps and configs[0].adversarial.method != "none":
        problems.add("adversarial.method has no steps to attack while train.freeze is all. Remove one of them.")
    with problems.collect():
        dataset = task_for(configs[0]).prepare(dataset, configs)
    problems.raise_if_any()
    return dataset
