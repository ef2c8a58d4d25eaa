"""What class offsets gain in macro F1 on rows that they were not fitted on: `python -m benchmarks.offsets DATA`.

It trains one model. Then it fits the decision rule on draws of its dev rows, and scores it on the other dev rows.
"""

import argparse
from statistics import fmean

import numpy as np

from cls_core.config.files import load_config, parse_assignments
from cls_core.config.sections import Train
from cls_core.runs.training_run import fit, prepared
from cls_core.runtime.allocator import tune_memory
from cls_core.runtime.cli import add_set_option
from cls_core.scoring.problem import Problem
from cls_core.training.inference import infer

_DRAWS = 20


def mean_score(problem: Problem, logits: np.ndarray, targets: np.ndarray, rows: int, settings: Train) -> float:
    chance, scores = np.random.default_rng(0), []
    for _ in range(_DRAWS):
        # Evenly from the rows in the order of their classes, which stratifies the draw.
        order = np.argsort(problem.strata(targets) + chance.random(len(targets)))
        drawn = order[((np.arange(rows) + chance.random()) * len(targets) / rows).astype(int)]
        others = np.setdiff1d(order, drawn)
        judged = problem.judge(
            logits[others], targets[others], problem.calibrate(logits[drawn], targets[drawn], settings)
        )
        scores.append(problem.measure(judged.predicted, targets[others])["macro_f1"])
    return 100 * fmean(scores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offsets", description=__doc__)
    parser.add_argument("data")
    add_set_option(parser)
    arguments = parser.parse_args()
    tune_memory()
    config, dataset = prepared(load_config(None, parse_assignments(arguments.set), arguments.data))
    trainer = fit(config, dataset)
    logits = infer(trainer.network.eval(), trainer.network.encode(dataset.dev.inputs), trainer.runtime)
    for rows in (100, 500):
        plain, fitted = (
            mean_score(dataset.problem, logits, dataset.dev.targets, rows, Train(metric="macro_f1", offsets=offsets))
            for offsets in ({}, None)
        )
        print(f"fitted on {rows} of {len(dataset.dev):,} dev rows: {plain:.1f} without offsets, {fitted:.1f} with")
