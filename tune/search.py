"""Run or continue a search: `python -m tune.search`, or the function `search`."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cls_core.runtime.cli import add_set_option, positive_int, run_command

if TYPE_CHECKING:
    from tune.execution.executors import Executor
    from tune.planning.plan import Plan
    from tune.reporting.result import SearchResult


def _plan(
    space: str | Path | Mapping[str, Any] | None,
    data: Any,
    trials: int | None,
    name: str | None,
    overrides: Mapping[str, Any] | None,
    address: str | None,
    from_study: str | None,
    executor: Executor | None = None,
) -> tuple[Plan, Executor]:
    from cls_core.data.frames import kept_under
    from tune.execution.cluster import cluster_address
    from tune.execution.executors import OnRay
    from tune.planning.checks import make_plan
    from tune.planning.request import Request
    from tune.study.record import KEPT_DATA

    executor = executor or OnRay(cluster_address(address))
    changes = {**(overrides or {}), **({} if trials is None else {"search.trials": trials})}
    request = Request(space, kept_under(KEPT_DATA, data), name, changes, from_study)
    return make_plan(request, executor.is_local), executor


def search(
    space: str | Path | Mapping[str, Any] | None = None,
    *,
    data: Any = None,
    trials: int | None = None,
    name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
    from_study: str | None = None,
    executor: Executor | None = None,
) -> SearchResult:
    """Run a study to its end, under ./mlruns. Called again, it continues, extends or just returns it.

    `data` is a path, a DataFrame, a Dataset, or a dict of the last two by split. Those are kept under ./mlruns/data.
    """
    plan, executor = _plan(space, data, trials, name, overrides, address, from_study, executor)

    from tune.pipeline import run_study

    return run_study(plan, executor)


def _describe(plan: Plan, executor: Executor) -> str:
    """Starts nothing and writes nothing. An existing cluster is asked for its nodes."""
    from tune.planning.resources import choose_placement, this_machine
    from tune.study.record import Study

    study = Study.check_continues(plan.name, plan.definition)
    with nullcontext(this_machine()) if executor.is_local else executor.session() as nodes:
        placement = choose_placement(plan.settings, plan.space.base.train, nodes)
    continues = [f"It continues a study with {len(study.finished())} finished trials."] if study else []
    return "\n".join([plan.describe(), plan.describe_resources(placement, nodes), *continues])


def _main(arguments: argparse.Namespace) -> None:
    from cls_core.config.files import parse_assignments

    options = {name: getattr(arguments, name) for name in ("data", "trials", "name", "address", "from_study")}
    options["overrides"] = parse_assignments(arguments.set)
    if arguments.dry_run:
        print(_describe(*_plan(arguments.space, **options)))
        return
    result = search(arguments.space, **options)
    print(result.summary)
    if result.model_uri:
        print(f"\nMLflow model: {result.model_uri}")
    if result.table_url:
        print(f"The trials in MLflow: {result.table_url}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m tune.search",
        description="Search hyperparameters. The same command again continues or extends the study.",
    )
    parser.add_argument("--space", help="a search file, a shipped one such as bert_cls.yaml, or a run config")
    parser.add_argument("--from", dest="from_study", metavar="STUDY", help="start from what this study learned")
    parser.add_argument("--data", metavar="PATH", help="one file, or a folder of splits")
    parser.add_argument("--trials", type=positive_int, metavar="N", help="trials in all, base included")
    parser.add_argument("--name", metavar="STUDY", help="default: the space's stem, plus the data's")
    add_set_option(parser)
    parser.add_argument("--address", metavar="RAY_ADDRESS", help="join this Ray cluster: HOST:PORT or auto")
    parser.add_argument("--dry-run", action="store_true", help="check everything, print the plan and stop")
    run_command(parser, _main)
