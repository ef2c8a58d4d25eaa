"""Train a small model on a larger one's predictions: `clstune distill`, or the function `distill`."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cls_core import load
from cls_core.runtime.cli import add_set_option, command_parser, run_command, say
from cls_core.runtime.terminal import format_table

if TYPE_CHECKING:
    from cls_core.runs.training_run import Trained


def distill(
    model_dir: str | Path,
    *,
    data: Any,
    out: str | Path,
    unlabelled: Any = None,
    overrides: Mapping[str, Any] | None = None,
) -> Trained:
    """Train a student on a model's probabilities, and print the score, size and speed of both.

    Args:
        model_dir: The teacher's model folder.
        data: The labelled rows: a path, a DataFrame, a Dataset, or a dict of the last two by split.
        out: The student's model folder.
        unlabelled: Further texts, as a file or a table, in place of `data.unlabelled`. Any labels in it are not read.
        overrides: The student's settings, such as `model.name` or `model.layers`.
    """
    from cls_core.config.files import flatten, load_config
    from cls_core.data.frames import as_path, is_path
    from cls_core.encoders.hub import with_encoder
    from cls_core.runs.distilling import side_by_side, student_settings, taught
    from cls_core.runs.training_run import defaults_in, run_training
    from cls_core.tasks.catalogue import prepare_dataset, read_dataset

    teacher, changes = load(model_dir), flatten(overrides or {})
    with as_path(data) as path, as_path(unlabelled) as pool:
        # The student is for the language of the data, whatever the encoder of an earlier release's `train` was.
        defaults = {key: value for key, value in (defaults_in(Path(out)) or {}).items() if key != "model.name"}
        changes |= {"data.unlabelled": pool} if pool else {}
        config = load_config(None, {**student_settings(teacher), **changes}, path, defaults)
        dataset = read_dataset(config)
        gone = [key for key, given in (("data.path", data), ("data.unlabelled", unlabelled)) if not is_path(given)]
        config = with_encoder(config.replace(dict.fromkeys(gone)), dataset.train.inputs)
        prepare_dataset(dataset, [config])  # before the teacher's long pass
        dataset = prepare_dataset(taught(dataset, teacher), [config])
    say(dataset.describe())
    if teacher.config.data.fold_dev:
        say("The teacher was trained on dev too, so only test scores the student fairly.")
    student = run_training(config, dataset, Path(out))
    rows = side_by_side(
        {"teacher": teacher, "student": load(out)}, dataset, dataset.problem.plain_metric(config.train.metric)
    )
    cells = [
        [name, score and f"{score:.4f}", f"{size:,.0f}", f"{speed:,.0f}"]
        for name, score, size, speed in map(dict.values, rows)
    ]
    print(format_table(list(rows[0]), cells))
    return student


def _main(arguments: argparse.Namespace) -> None:
    from cls_core.config.files import parse_assignments

    options = {name: getattr(arguments, name) for name in ("data", "out", "unlabelled")}
    student = distill(arguments.model_dir, overrides=parse_assignments(arguments.set), **options)
    print(*student.score_lines(), f"model: {student.folder}", sep="\n")
    say(f"Next: clstune evaluate {student.folder} FILE --against {arguments.model_dir}")


if __name__ == "__main__":
    parser = command_parser(
        "cls_core.distill",
        "Train a small, fast student on a model's predictions.",
        "model --data tickets.csv --unlabelled inbox.csv --out student",
    )
    parser.add_argument("model_dir", metavar="MODEL_DIR", help="the teacher")
    parser.add_argument(
        "--data", required=True, metavar="PATH", help="the labelled data: one file, or a folder of splits"
    )
    parser.add_argument("--unlabelled", metavar="FILE", help="further texts; any labels in it are not read")
    parser.add_argument("--out", required=True, metavar="DIR", help="the student's model folder")
    add_set_option(parser)
    run_command(parser, _main)
