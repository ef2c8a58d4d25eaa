"""Inference cost, measured alike for every trial."""

import time
from dataclasses import replace

import numpy as np
import torch

from cls_core.config.fields import Role
from cls_core.config.schema import RunConfig
from cls_core.data.dataset import Dataset
from cls_core.runtime.device import Runtime
from cls_core.runtime.files import digest
from cls_core.tasks.catalogue import task_for
from tune.planning.plan import Plan, data_key
from tune.study.record import Study

_SAMPLE_ROWS = 24
_ROUNDS = 4


def measure_latency(config: RunConfig, dataset: Dataset) -> float:
    """Mean milliseconds per dev example: one at a time, in fp32, on one CPU thread.

    It counts the thread's own time and keeps each example's best round, so running trials hardly disturb it.
    """
    sample = dataset.dev.take(np.random.default_rng(0).permutation(len(dataset.dev))[:_SAMPLE_ROWS])
    seconds = np.zeros((_ROUNDS, len(sample)))
    with Runtime.choose("cpu", "fp32", 1).active(), torch.no_grad():
        setup = task_for(config).build(
            config, replace(dataset, train=sample, dev=sample, excluded_rows=None), np.arange(len(sample))
        )
        batches = [setup.examples.batch(np.array([row])) for row in range(len(sample))]
        setup.network.eval()
        for index in np.ndindex(seconds.shape):
            started = time.thread_time()
            setup.network(batches[index[1]])
            seconds[index] = time.thread_time() - started
    return round(1000 * float(seconds.min(axis=0).mean()), 3)


def latency_of(config: RunConfig, plan: Plan, study: Study) -> float | None:
    """Always on the driver, and once per shape: weights and training settings do not change the cost."""
    if study.settings.latency is None:
        return None
    settings = plan.simplest(config)
    key = digest([data_key(config), [settings.get(name) for name in config.keys_with(Role.SHAPE)]])
    if key not in study.header.latencies:
        study.update(latencies={**study.header.latencies, key: measure_latency(config, plan.dataset(config))})
    return study.header.latencies[key]
