"""Several studies at a glance: a line for each, or a column for each."""

import time
from collections.abc import Sequence
from pathlib import Path

from cls_core.config.fields import as_list
from cls_core.runtime.errors import InputError, printable
from cls_core.runtime.files import megabytes
from cls_core.runtime.terminal import format_table
from tune import delivery
from tune.reporting.tables import score_text, value_text
from tune.reporting.verdict import verdict_word
from tune.study.record import Study, is_running
from tune.study.runs import short_name

_LISTED = ("study", "started", "data", "verdict", "winner", "encoder", "metric", "dev", "test", "MB")


def _facts(study: Study) -> dict[str, str]:
    winner, conclusion, base = delivery.winner(study), study.conclusion(), study.definition.base
    scored = delivery.scored_on_dev(study, conclusion)[0] if conclusion else winner
    test, base_test = (scores or {} for scores in ((conclusion.test, conclusion.base_test) if conclusion else ({}, {})))
    state = verdict_word(study, conclusion) if conclusion else "unfinished"
    return {
        "study": study.name,
        "started": time.strftime("%Y-%m-%d %H:%M", time.localtime(study.header.created)),
        "data": " + ".join(Path(path).name for path in as_list(base.get("data.train") or base["data.path"] or "")),
        "rows": ", ".join(f"{rows:,} {split}" for split, rows in study.definition.rows.items()),
        "verdict": "running" if is_running(study.name) else state,
        "trials": f"{len(study.finished()):,} in {study.header.seconds / 60:.1f} min",
        "winner": winner.name if winner else "",
        "encoder": short_name(winner.encoder or "") if winner else "",
        "metric": study.metric,
        "dev": score_text(scored.score if scored else None),
        "test": score_text(test.get(study.metric)),
        "base on test": score_text(base_test.get(study.metric)),
        "MB": f"{megabytes([study.folder]):,.1f}",
    }


def overview(names: Sequence[str]) -> str:
    rows = []
    for name in names:
        try:
            facts = _facts(Study(name))
        except InputError:
            facts = {"study": name, "verdict": "cannot be read"}
        rows.append([facts.get(title, "") for title in _LISTED])
    return printable(f"The studies here, the latest first:\n{format_table(_LISTED, rows)}")


def side_by_side(studies: Sequence[Study]) -> str:
    """Their facts, and the searched settings in which their winners differ."""
    facts = list(map(_facts, studies))
    titles, *rows = ([title, *(one[title] for one in facts)] for title in facts[0])
    settings = [winner.config.effective() if (winner := delivery.winner(study)) else {} for study in studies]
    searched = (*(key for study in studies for key in study.space.keys), "train.self_training")
    for key in dict.fromkeys(key for key in searched if key != "model.name"):
        values = [value_text(key, one[key]) if key in one else "" for one in settings]
        rows += [[key, *values]] if len(set(values)) > 1 else []
    return printable(format_table(titles, rows))
