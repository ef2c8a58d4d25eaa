"""Run or continue a search: `clstune search`, or the function `search`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cls_core.runtime.cli import add_set_option, command_parser, positive_int, run_command

if TYPE_CHECKING:
    from tune.execution.executors import Executor
    from tune.planning.plan import Plan
    from tune.reporting.result import SearchResult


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

    Args:
        space: A search file, the name of a shipped one, a run config, or a dict with the same content.
        data: A path, a DataFrame, a Dataset, or a dict of the last two by split. Tables are kept under ./mlruns/data.
        trials: The number of trials in all, base included.
        name: The study's name. By default, the space's stem and the data's.
        overrides: Settings to change, by dotted or nested key.
        address: A Ray cluster to join, as HOST:PORT or `auto`.
        from_study: An earlier study, whose winner becomes base.
        executor: Where the jobs run, in place of Ray.
    """
    plan, executor = _plan(
        executor, address, trials, space=space, data=data, name=name, overrides=overrides, earlier=from_study
    )

    from tune.pipeline import run_study

    return run_study(plan, executor)


def _plan(executor: Executor | None, address: str | None, trials: int | None, **asked: Any) -> tuple[Plan, Executor]:
    from cls_core.data.frames import kept_under
    from tune.execution.executors import OnRay, nodes_of
    from tune.planning.checks import make_plan
    from tune.planning.request import Request
    from tune.study.record import KEPT_DATA

    asked["overrides"] = {**(asked["overrides"] or {}), **({} if trials is None else {"search.trials": trials})}
    asked["data"], executor = kept_under(KEPT_DATA, asked["data"]), executor or OnRay(address)
    return make_plan(Request(**asked), executor.is_local, lambda: nodes_of(executor)), executor


def _main(arguments: argparse.Namespace) -> None:
    from cls_core.config.files import parse_assignments

    options = {name: getattr(arguments, name) for name in ("space", "data", "trials", "name", "address")}
    options["overrides"] = parse_assignments(arguments.set)
    if arguments.dry_run:
        from tune.pipeline import dry_run

        print(dry_run(*_plan(None, earlier=arguments.from_study, **options)))
        return
    result = search(from_study=arguments.from_study, **options)
    print(result.summary)
    if result.model_uri:
        print(f"\nMLflow model: {result.model_uri}")
    if result.table_url:
        print(f"The trials in MLflow: {result.table_url}")
        if not os.environ.get("MLFLOW_TRACKING_URI", "").startswith("http"):
            print(
                "That link needs `mlflow ui` to run here. With --port, change the link's port too, or set MLFLOW_PORT."
            )


if __name__ == "__main__":
    parser = command_parser(
        "tune.search",
        "Search hyperparameters. The same command again continues or extends the study.",
        "--space bert_cls.yaml --data tickets.csv",
        "--space bert_cls.yaml --data tickets.csv --set search.time_budget=10m",
        "--from bert_cls-tickets --data february.csv",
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
