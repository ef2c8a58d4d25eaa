"""Whether a command may continue a stored study."""

from typing import Any

from cls_core.config.schema import DATA_PATH_KEYS, REVISIONS
from cls_core.data.dataset import describe_part
from tune.study.definition import Definition
from tune.study.space import Dimension


def _base_differences(stored: Definition, asked: Definition) -> list[str]:
    def content(definition: Definition, value: Any) -> Any:
        return definition.folders.get(value, value) if isinstance(value, str) else value

    # Data and model folders count by their content, so they may move.
    before = {**stored.space.base.flat(), **stored.base}
    return [
        f"{key} was {before.get(key)!r}, now {value!r}" if before.get(key) != value else f"the files of {value} changed"
        for key, value in asked.base.items()
        if key not in (*DATA_PATH_KEYS, REVISIONS) and content(stored, before.get(key)) != content(asked, value)
    ]


def _is_same_or_wider(before: Dimension, now: Dimension) -> bool:
    same_kind = (before.choices, before.log, before.step, before.when) == (now.choices, now.log, now.step, now.when)
    return same_kind and (now.choices is not None or (now.contains(before.low) and now.contains(before.high)))


def _space_differences(stored: Definition, asked: Definition) -> list[str]:
    before, now = ({dimension.key: dimension for dimension in d.dimensions} for d in (stored, asked))
    return [
        *(f"{key} is no longer searched" for key in before if key not in now),
        *(f"{key} is newly searched" for key in now if key not in before),
        *(
            f"{key} was searched over {before[key].describe()}, now {now[key].describe()}"
            for key in now
            if key in before and not _is_same_or_wider(before[key], now[key])
        ),
    ]


def differences(stored: Definition, asked: Definition) -> list[str]:
    """Empty if the study can go on. Ranges may widen, and search settings other than latency may change."""
    found = [
        f"{describe_part(part)} changed" for part, value in asked.data.items() if stored.data.get(part, value) != value
    ]
    found += _base_differences(stored, asked) + _space_differences(stored, asked)
    found += [
        f"the revision of {name} was {revision}"
        for name, revision in stored.base.get(REVISIONS, {}).items()
        if asked.base.get(REVISIONS, {}).get(name, revision) != revision
    ]
    if stored.settings.latency != asked.settings.latency:
        found.append(f"search.latency was {stored.settings.latency}, now {asked.settings.latency}")
    found += [
        f"the files of {name} changed"
        for name, value in asked.folders.items()
        if stored.folders.get(name, value) != value
    ]
    return list(dict.fromkeys(found))


def asks_for_more(stored: Definition, asked: Definition) -> bool:
    """Whether a study that has run out of trials or time may now have some again."""
    keys = {"trials", "time_budget", "start", "screen"}
    before, now = ((d.dimensions, d.settings.model_dump(include=keys)) for d in (stored, asked))
    return before != now
