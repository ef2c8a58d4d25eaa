"""`--from STUDY`: a search whose base is an earlier study's winner, and which tries its other good trials first."""

from collections.abc import Mapping
from typing import Any

from cls_core.config.schema import DATA_PATH_KEYS
from cls_core.runtime.errors import InputError
from tune.planning.space_parsing import dotted_entries
from tune.study.record import Study
from tune.study.runs import Kind, State

_GOOD_TRIALS = 4


def inherited(earlier: Study, space: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The sections of a search file. `space` and `settings` are those of the file that was given, or the study's."""
    winner = earlier.winner()
    if winner is None or winner.state is not State.COMPLETE:
        raise InputError(f"--from {earlier.name}: it has no complete trial yet. Finish it first.")
    # New data has no earlier split to stay true to, and its own size decides whether trials see a sample.
    dropped = (*DATA_PATH_KEYS, "data.fold_dev", "data.split_version", "data.sample_rows")
    base = {key: value for key, value in winner.config.flat().items() if key not in dropped}
    entries = dotted_entries(space, base)
    good = [trial for trial in earlier.ranked(Kind.TRIAL) if trial is not winner][:_GOOD_TRIALS]
    starts = [{key: value for key, value in trial.config.flat().items() if key in entries} for trial in good]
    return {"base": base, "space": space, "search": {**settings, "start": [*starts, *settings.get("start", [])]}}
