"""Print or export a study's results: `python -m tune.results`."""

import argparse
from pathlib import Path

from cls_core.runtime.cli import run_command, say
from cls_core.runtime.errors import InputError


def _main(arguments: argparse.Namespace) -> None:
    from cls_core.data.formats.writing import write_csv
    from cls_core.runtime.outputs import check_output_file
    from tune.reporting.summary import overview, summary
    from tune.reporting.tables import csv_table
    from tune.study.record import STUDIES, Study, study_names
    from tune.tracking.local_store import follow_folder

    name, names = arguments.study, study_names()
    if name is None:
        if not names:
            raise InputError(f"There is no study in {STUDIES}. Run this in the folder where the search ran.")
        name = names.pop()
    study = Study(name)
    follow_folder()
    if arguments.csv:
        check_output_file(Path(arguments.csv), "--csv")
        write_csv(Path(arguments.csv), "--csv", *csv_table(study))
        say(f"Wrote {arguments.csv}.")
    print(summary(study))
    if arguments.study is None:
        print(f"\n{overview([name, *reversed(names)])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tune.results", description="Show a study, finished or not.")
    parser.add_argument("study", metavar="STUDY", nargs="?", help="default: the latest, and a list of all")
    parser.add_argument("--csv", metavar="FILE", help="also write one row per trial")
    run_command(parser, _main)
