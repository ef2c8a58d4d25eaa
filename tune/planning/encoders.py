"""Settles which encoders a study screens, and fetches them."""

from dataclasses import dataclass, replace

from cls_core.config.files import anchor_path
from cls_core.config.schema import REVISIONS, RunConfig, TextConfig
from cls_core.data.dataset import Dataset
from cls_core.models.encoders import candidate_encoders, is_downloaded, with_revisions
from cls_core.runtime.cli import say
from cls_core.runtime.errors import InputError
from cls_core.tasks.catalogue import task_for
from tune.planning.search_file import SearchFile
from tune.study.definition import Definition
from tune.study.space import Space

_NAME = "model.name"


@dataclass(frozen=True)
class Encoders:
    """The encoders to screen, and the space with them put in."""

    names: list[str]
    space: Space
    notes: list[str]
    downloaded_bytes: int = 0


def _wanted(file: SearchFile, dataset: Dataset) -> list[str]:
    asked, base = file.settings.screen, file.space.base
    if asked is False or (asked is None and not file.asks_for_screen):
        return []
    if not isinstance(base, TextConfig) or not base.model.pretrained:
        if asked:
            raise InputError("search.screen needs texts and a pretrained encoder. Remove it.")
        return []
    if isinstance(asked, list):
        return [anchor_path(_NAME, name, file.path.parent) for name in asked]
    if file.asks_for_screen and _NAME not in file.pinned:
        return candidate_encoders(dataset.train.inputs)
    return next((d.choices for d in file.space.dimensions if d.key == _NAME and d.choices), [base.model.name])


def _why_unusable(config: RunConfig, dataset: Dataset) -> str | None:
    try:
        task_for(config).prepare(dataset, [config])
    except InputError as error:
        return str(error.args[0]).removeprefix(f"{_NAME}: ").partition(". ")[0]
    return None


def choose_encoders(file: SearchFile, dataset: Dataset, stored: Definition | None) -> Encoders:
    """One that cannot be fetched, or cannot read the data, is skipped and named."""
    base, wanted = file.space.base, _wanted(file, dataset)
    names, notes, downloaded = [], [], 0
    if wanted and stored and stored.encoders:
        # What could be fetched may differ from day to day, and the study's space must not.
        names, wanted = stored.encoders, []
    searched = next((d.choices or [] for d in file.space.dimensions if d.key == _NAME), [])
    if stored and REVISIONS in stored.base and REVISIONS in base.flat():
        base = base.replace({REVISIONS: {**stored.base[REVISIONS], **base.flat()[REVISIONS]}})
    base = with_revisions(base, [*names, *wanted, *searched])
    for name in wanted:
        config, is_new = base.replace({_NAME: name}), not is_downloaded(name)
        if is_new:
            say(f"Downloading {name}.")
        if reason := _why_unusable(config, dataset):
            notes.append(f"Skipped {name}: {reason}.")
            continue
        names.append(name)
        downloaded += is_new * 4 * task_for(config).cost(config, dataset).parameters

    dimensions = list(file.space.dimensions)
    if file.asks_for_screen and _NAME not in file.pinned:
        dimensions = [replace(d, choices=names) if d.key == _NAME else d for d in dimensions if names or d.key != _NAME]
        if names and base.flat()[_NAME] not in names and (reason := _why_unusable(base, dataset)):
            base = base.replace({_NAME: names[0]})
            notes.append(f"Base uses {names[0]}, since {reason}.")
    return Encoders(names, Space(base, dimensions), notes, downloaded)
