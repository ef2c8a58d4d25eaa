"""How a config names a user's own metric. Only a training looks the function up; all else treats it as a name."""

import importlib
import re
import sys
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

from cls_core.runtime.errors import InputError, first_line

LOWER_IS_BETTER = "min:"
PATTERN = rf"^({LOWER_IS_BETTER})?[\w.]+:[\w.]+$"
# The functions that were given from Python, by the name that stands for them in a config.
_given: dict[str, Callable[..., Any]] = {}


def is_own(metric: str | None) -> bool:
    return ":" in (metric or "")


def named(metric: Any) -> Any:
    """A function becomes `module:function`, which a config can store."""
    if not callable(metric):
        return metric
    place = metric if hasattr(metric, "__qualname__") else type(metric)
    name = re.sub(r"[^\w.:]", "", f"{place.__module__}:{place.__qualname__}")
    name = LOWER_IS_BETTER * bool(getattr(metric, "lower_is_better", False)) + name
    _given[name] = metric
    return name


def find_function(metric: str) -> Callable[..., Any]:
    if metric in _given:
        return _given[metric]
    module, path = metric.split(":")[-2:]
    # `python -m` looks in the working folder, and an installed command would not.
    sys.path += [] if {"", str(Path.cwd())} & set(sys.path) else [str(Path.cwd())]
    try:
        function: Any = reduce(getattr, path.split("."), importlib.import_module(module))
    except Exception as error:  # importing runs the user's code, which may raise anything
        raise InputError(
            f"train.metric: {metric} could not be imported ({first_line(error)}). Run the command where "
            f"`from {module} import {path}` works, or choose another metric."
        ) from error
    return function
