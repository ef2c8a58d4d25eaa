"""Inference cost, measured alike for every config."""

import time

import numpy as np
import torch

from cls_core.config.schema import RunConfig
from cls_core.data.dataset import Dataset
from cls_core.runtime.device import Runtime
from cls_core.tasks.catalogue import task_for
from cls_core.tasks.heads import KernelHead
from cls_core.training.kernel_ridge import anchor_count

_SAMPLE_ROWS = 24
_ROUNDS = 4


def measure_latency(config: RunConfig, dataset: Dataset, rows: int) -> float:
    """Mean milliseconds per dev example: one at a time, in fp32, on one CPU thread.

    A kernel head has the size that `rows` training rows give it.
    It counts the thread's own time and keeps each example's best round, so running trials hardly disturb it.
    """
    sample = np.random.default_rng(0).permutation(dataset.dev_rows)[:_SAMPLE_ROWS]
    seconds = np.zeros((_ROUNDS, len(sample)))
    with Runtime.choose("cpu", "fp32", 1).active(), torch.no_grad():
        setup = task_for(config).build(config, dataset.only(sample), np.arange(len(sample)))
        if config.has_kernel_head:
            setup.network.head = KernelHead.of_size(
                anchor_count(rows), len(setup.network.head.centre), dataset.problem.outputs
            )
        batches = [setup.examples.batch(np.array([row])) for row in range(len(sample))]
        setup.network.eval()
        for index in np.ndindex(seconds.shape):
            started = time.thread_time()
            setup.network(batches[index[1]])
            seconds[index] = time.thread_time() - started
    return round(1000 * float(seconds.min(axis=0).mean()), 3)
