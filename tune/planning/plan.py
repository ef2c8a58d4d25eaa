"""Everything that can be checked before Ray starts, and the plan that results."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cls_core.config.schema import RunConfig
from cls_core.data.dataset import Dataset
from cls_core.runtime.errors import InputError, Problems
from cls_core.runtime.files import digest
from cls_core.scoring.metrics import choose_metric
from cls_core.tasks.interface import prepare_dataset, read_dataset, task_for
from tune.planning.resources import choose_placement, this_machine
from tune.planning.search_file import SearchFile, read_search_file
from tune.study.settings import SearchSettings
from tune.study.space import Space

# Keys that the data can make invalid, beside those that decide the model's shape.
_DATA_BOUND_KEYS = ("train.class_weights", "train.threshold")


def data_key(config: RunConfig) -> str:
    """Equal for configs that read the same rows."""
    settings = config.flat()
    return digest([settings[key] for key in config.reading_keys])


@dataclass(frozen=True)
class Plan:
    name: str
    experiment: str
    space: Space
    settings: SearchSettings
    # By `data_key`; more than one when the space varies the text column or the training file.
    datasets: dict[str, Dataset]
    # Folders that trials read, by the value that names them in a config.
    folders: dict[str, Path]

    def dataset(self, config: RunConfig) -> Dataset:
        return self.datasets[data_key(config)]

    def simplest(self, config: RunConfig) -> dict[str, Any]:
        """Equal for configs that train the same model."""
        return task_for(config).simplify(config, self.dataset(config)).effective()

    def definition(self) -> dict[str, Any]:
        """What a study must keep for its trials to stay comparable."""
        fingerprints = [dataset.fingerprints for dataset in self.datasets.values()]
        return {
            "experiment": self.experiment,
            "base": self.space.base.flat(),
            "dimensions": [asdict(dimension) for dimension in self.space.dimensions],
            "settings": self.settings.model_dump(),
            "data": {part: "+".join(str(found[part]) for found in fingerprints) for part in fingerprints[0]},
            "folders": {name: _folder_digest(folder) for name, folder in self.folders.items()},
        }

    def describe(self) -> str:
        base, settings = self.dataset(self.space.base), self.settings
        notes = dict.fromkeys(note for dataset in self.datasets.values() for note in dataset.notes)
        lines = [f"Study: {self.name}", f"Data: {base.summary()}.", *(f"  {note}" for note in notes)]
        if not self.space.dimensions:
            return "\n".join([*lines, f"One run of base, scored by dev {self.space.base.train.metric}."])
        budget = f", within {settings.time_budget:g} s" if settings.time_budget else ""
        lines.append(
            f"Search: {settings.trials} trials{budget} for the best dev {self.space.base.train.metric} "
            f"(sampler {settings.sampler}, pruner {settings.pruner}); trial 0 is base."
        )
        lines += [f"  {dimension.key}: {dimension.describe()}" for dimension in self.space.dimensions]
        if settings.confirm:
            lines.append(
                f"Then: the best {settings.confirm.top} and base on {settings.confirm.seeds} fresh seeds each."
            )
        return "\n".join(lines)


def model_files_in(folder: Path) -> list[Path]:
    """What loading reads. A training folder's optimizer states and other formats are left behind."""
    files = sorted(file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
    skipped = {".pt", ".pth", ".h5", ".msgpack", ".ot", ".onnx", ".py", ".md"}
    if any(file.suffix == ".safetensors" for file in files):
        skipped.add(".bin")
    return [file for file in files if file.suffix not in skipped]


def _folder_digest(folder: Path) -> str:
    hashes = {}
    for path in model_files_in(folder):
        with path.open("rb") as file:
            hashes[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digest(hashes)


def _study_name(file: SearchFile, data: str | Path | None, name: str | None) -> str:
    if name is None:
        stems = [file.path.stem, *([Path(data).resolve().stem] if data else [])]
        return re.sub(r"[^\w.-]+", "_", "-".join(stems)).lstrip(".-")[:100]
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise InputError(f"--name {name!r}: use up to 100 letters, digits, dots, dashes and underscores.")
    return name


def _check_datasets(configs: list[RunConfig], problems: Problems) -> dict[str, Dataset]:
    groups: dict[str, list[RunConfig]] = {}
    for config in configs:
        groups.setdefault(data_key(config), []).append(config)
    datasets = {}
    for key, group in groups.items():
        with problems.collect():
            datasets[key] = prepare_dataset(read_dataset(group[0]), group)
    scored_on = {(d.fingerprints["labels"], d.dev.targets.tobytes()) for d in datasets.values()}
    has_held_out = len(datasets) > 1 and any(dataset.dev_is_held_out for dataset in datasets.values())
    if len(scored_on) > 1 or has_held_out:
        problems.add(
            "The searched data keys give trials different dev rows or labels, so their scores cannot be compared. "
            "Give a dev file in which every searched column is filled."
        )
    return datasets


def make_plan(
    space_name: str | Path, data: str | Path | None, name: str | None, overrides: Mapping[str, Any], local: bool
) -> Plan:
    problems = Problems()
    file = read_search_file(space_name, overrides, data, problems)
    space, settings, base = file.space, file.settings, file.space.base
    with problems.collect():
        name = _study_name(file, data, name)
    if not space.dimensions:
        settings = settings.model_copy(update={"trials": 1, "confirm": None})
    if base.data.fold_dev:
        problems.add("data.fold_dev leaves no dev set to rank trials on. Use tune.retrain --fold-dev after the search.")
    if local:
        with problems.collect():
            choose_placement(settings, base.train, this_machine())

    points = space.combinations_of([*base.reading_keys, *base.shape_keys, *_DATA_BOUND_KEYS])
    configs = [base, *(base.replace(point) for point in points if point)]
    datasets = _check_datasets(configs, problems)
    if settings.register_as and any(not dataset.columns.text for dataset in datasets.values()):
        problems.add("search.register_as: only models that read text columns are logged to MLflow. Remove the key.")
    problems.raise_if_any()

    assert name is not None
    metric = choose_metric(base.train.metric, datasets[data_key(base)].labels.problem)
    folders = {str(folder): folder for config in configs for folder in config.local_folders().values()}
    space = Space(base.replace({"train.metric": metric}), space.dimensions)
    return Plan(name, file.path.stem, space, settings, datasets, folders)
