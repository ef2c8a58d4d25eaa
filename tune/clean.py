"""Remove studies, with their MLflow models and kept rows: `clstune clean`."""

import argparse
import sys
from contextlib import ExitStack

from cls_core.runtime.cli import command_parser, run_command
from cls_core.runtime.errors import InputError, printable
from cls_core.runtime.files import megabytes


def _agrees() -> bool:
    print("Remove these? [y/N] ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline()):
        raise InputError("There is nobody to ask, so nothing was removed. Add --yes to go ahead.")
    return answer.strip().lower() in ("y", "yes")


def _main(arguments: argparse.Namespace) -> None:
    from tune.cleaning import plan_removal
    from tune.study.record import Study, study_lock, study_names
    from tune.tracking.session import mlflow_settings

    studies = list(map(Study, dict.fromkeys(arguments.study)))
    if paths := [study.name for study in studies if study.name not in study_names()]:
        raise InputError(f"{paths[0]} is a path. Give the study's name, in the folder where its search ran.")
    with ExitStack() as held, mlflow_settings():
        for study in studies:
            held.enter_context(study_lock(study.name))
        removal = plan_removal(studies)
        print(printable("\n".join(removal.lines)), flush=True)
        if not (arguments.yes or _agrees()):
            print("Nothing was removed.")
            return
        size = megabytes(removal.files)
        removal.carry_out()
    print(f"Removed {size:,.1f} MB.")


if __name__ == "__main__":
    parser = command_parser(
        "tune.clean", "Remove studies, with their MLflow models and kept rows. Registered models stay.", "january --yes"
    )
    parser.add_argument("study", metavar="STUDY", nargs="+")
    parser.add_argument("--yes", action="store_true", help="do not ask first")
    run_command(parser, _main)
