"""Train a study's winner, or another trial, again: `clstune retrain`, or the function `retrain`."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cls_core.runtime.cli import add_set_option, command_parser, positive_int, run_command

if TYPE_CHECKING:
    from tune.retraining import Retrained


def retrain(
    study: str,
    *,
    trial: int | None = None,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    data: Any = None,
    seeds: int = 1,
    fold_dev: bool = False,
    exact: bool = False,
    devices: int | None = None,
) -> Retrained:
    """Train the winner of a study again, and return the trial with a model for each seed.

    Args:
        study: The name of a study under ./mlruns.
        trial: The number of a trial to train in place of the winner.
        out: The model folder. By default, one under the study's `retrained/`.
        overrides: Settings to change, by dotted or nested key.
        data: Other data, as in `search`.
        seeds: How many seeds to train on. The first is the trial's own.
        fold_dev: Train on dev too.
        exact: Use the device, the precision and the threads of the search.
        devices: How many of this machine's GPUs, or CPU workers, share the training. By default, the GPUs that help.
    """
    from tune.retraining import retrain_trial

    return retrain_trial(study, trial, out, overrides or {}, data, seeds, fold_dev, exact, devices)


def format_retrained(retrained: Retrained) -> str:
    from cls_core.runtime.terminal import format_table
    from tune.reporting.tables import score_text

    trial, metric = retrained.trial, str(retrained.models[0].config.train.metric)
    scores = [[model.metrics.get(split, {}).get(metric) for split in ("dev", "test")] for model in retrained.models]
    rows = [[f"{trial.name} in the search", score_text(trial.best.metrics.get(metric) if trial.best else None), "", ""]]
    for model, pair in zip(retrained.models, scores, strict=True):
        rows.append([f"retrained, seed {model.config.train.seed}", *map(score_text, pair), str(model.folder)])
    for name, statistic in (("mean", statistics.fmean), ("sd", statistics.stdev)) if len(scores) > 1 else ():
        columns = zip(*scores, strict=True)
        rows.append([name, *("" if None in column else score_text(statistic(column)) for column in columns), ""])
    caveat = "" if retrained.same_dev else "\nThe dev rows differ from the search's, so the scores are not comparable."
    return format_table(["", f"dev {metric}", f"test {metric}", "model"], rows) + caveat


def _main(arguments: argparse.Namespace) -> None:
    from cls_core.config.files import parse_assignments

    names = ("trial", "out", "data", "seeds", "fold_dev", "exact", "devices")
    options = {name: getattr(arguments, name) for name in names}
    print(format_retrained(retrain(arguments.study, overrides=parse_assignments(arguments.set), **options)))


if __name__ == "__main__":
    parser = command_parser(
        "tune.retrain",
        "Train a study's winner again. The same command resumes it.",
        "bert_cls-tickets",
        "bert_cls-tickets --trial 3 --seeds 3",
    )
    parser.add_argument("study", metavar="STUDY")
    parser.add_argument("--trial", type=int, metavar="N", help="this trial instead of the winner")
    parser.add_argument("--out", metavar="DIR", help="default: a folder under the study's retrained/")
    parser.add_argument("--data", metavar="PATH", help="train on this data instead")
    parser.add_argument("--seeds", type=positive_int, default=1, metavar="N", help="train N times, into seed-* folders")
    parser.add_argument("--fold-dev", action="store_true", help="train on dev too, for the trial's number of epochs")
    parser.add_argument("--exact", action="store_true", help="on the device, precision and threads of the search")
    parser.add_argument(
        "--devices", type=positive_int, metavar="N", help="share the training (default: GPUs that help)"
    )
    add_set_option(parser)
    run_command(parser, _main)
