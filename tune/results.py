"""Print, compare or export studies' results: `clstune results`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cls_core.runtime.cli import command_parser, run_command, say
from cls_core.runtime.errors import InputError, printable

if TYPE_CHECKING:
    from tune.study.record import Study


def _write_files(study: Study, paths: dict[str, Path]) -> None:
    """`paths` are by option: `csv` for the trials, and `dev` or `test` for those rows."""
    from cls_core.data.formats.writing import check_csv_file, write_csv
    from cls_core.runtime.outputs import check_output_file
    from tune.reporting.tables import csv_table

    for option, path in paths.items():
        (check_output_file if option == "csv" else check_csv_file)(path, f"--{option}")
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise InputError("Two options name the same file. Give each its own.")
    tables = {"csv": csv_table(study)}
    if splits := paths.keys() - tables.keys():
        from tune.comparison import held_out_records, stored_dataset

        dataset = stored_dataset(study)
        found = {name: held_out_records(study, dataset, name, getattr(dataset, name)) for name in splits}
        tables.update({name: (list(records[0]), records) for name, records in found.items()})
    for option, path in paths.items():
        write_csv(path, f"--{option}", *tables[option])
        say(f"Wrote {path}.")


def _differences(first: Study, others: Sequence[Study]) -> str:
    from tune.comparison import on_shared_test_rows

    lines = []
    for other in others:
        try:
            found = on_shared_test_rows(other, first)
            lines.append(f"{other.name} against {first.name}, on {found.rows:,} shared test rows: {found.describe()}")
        except InputError as error:
            lines.append(f"{other.name} and {first.name} have no paired difference. {error}")
    return printable("\n".join(lines))


def _main(arguments: argparse.Namespace) -> None:
    from tune.reporting.overview import overview, side_by_side
    from tune.reporting.summary import summary
    from tune.study.record import STUDIES, Study, study_names
    from tune.tracking.local_store import follow_folder

    if not (names := arguments.study or study_names()[-1:]):
        raise InputError(f"There is no study in {STUDIES}. Run this in the folder where the search ran.")
    first, *others = map(Study, names)
    paths = {name: Path(path) for name in ("csv", "dev", "test") if (path := getattr(arguments, name))}
    if others and paths:
        raise InputError(f"--{next(iter(paths))} writes a file of one study. Name only that one.")
    follow_folder()
    _write_files(first, paths)
    print(f"{side_by_side([first, *others])}\n\n{_differences(first, others)}" if others else summary(first))
    if not arguments.study:
        print(f"\n{overview(study_names()[::-1])}")


if __name__ == "__main__":
    parser = command_parser(
        "tune.results",
        "Show a study, finished or not, or set several side by side.",
        "",
        "january february",
        "february --test held_out.csv",
    )
    parser.add_argument("study", metavar="STUDY", nargs="*", help="default: the latest, and a list of all")
    parser.add_argument("--csv", metavar="FILE", help="also write one row per trial")
    parser.add_argument("--dev", metavar="FILE", help="also write the study's dev rows, with all their columns")
    parser.add_argument("--test", metavar="FILE", help="the same for its test rows")
    run_command(parser, _main)
