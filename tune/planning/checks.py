"""Every check that can be made before Ray starts. What passes them is a `Plan`."""

import os
from dataclasses import replace

from cls_core.config.fields import Role
from cls_core.config.schema import RunConfig
from cls_core.data.dataset import SPLIT_NAMES, Dataset
from cls_core.data.splitting import sampled
from cls_core.encoders.hub import folder_digest
from cls_core.runtime.errors import InputError, Problems
from cls_core.tasks.catalogue import prepare_dataset, read_dataset
from tune.planning.encoders import Encoders, choose_encoders
from tune.planning.plan import Plan, data_key
from tune.planning.request import Request
from tune.planning.resources import choose_placement, this_machine
from tune.planning.search_file import SearchFile, read_search_file
from tune.study.definition import Definition
from tune.study.recipes import ALL_ROWS
from tune.study.record import Study
from tune.study.space import Space

# On data of more than twice this many rows, trials see a sample of this size.
_TRIAL_ROWS = 10_000


def _configs_to_check(space: Space, interior: bool = False) -> list[RunConfig]:
    """Base, and every combination of the keys that the data or an encoder could make invalid."""
    keys = space.base.keys_with(Role.ROWS, Role.SHAPE, Role.PROBLEM_BOUND, Role.LAYER_BOUND)
    return [space.base, *(space.base.replace(point) for point in space.combinations_of(keys, interior) if point)]


def _check_datasets(space: Space, of_base: Dataset, problems: Problems) -> dict[str, Dataset]:
    ends, thorough = _configs_to_check(space), _configs_to_check(space, interior=True)
    groups: dict[str, list[RunConfig]] = {}
    for config in ends:
        groups.setdefault(data_key(config), []).append(config)
    datasets: dict[str, Dataset] = {}
    for key, group in groups.items():
        with problems.collect():
            whole = read_dataset(group[0].replace(ALL_ROWS)) if datasets else of_base
            checked = prepare_dataset(sampled(whole, space.base.data.sample_rows), group)
            datasets[key] = replace(whole, problem=checked.problem, notes=checked.notes)
            if len(thorough) > len(ends):
                prepare_dataset(checked, [config for config in thorough if data_key(config) == key])
        if not datasets:
            break  # base's own problem, which the others would only repeat
    scored_on = {(d.fingerprints["labels"], d.dev.targets.tobytes()) for d in datasets.values()}
    has_held_out = len(datasets) > 1 and any(dataset.dev_is_held_out for dataset in datasets.values())
    if len(scored_on) > 1 or has_held_out:
        problems.add(
            "The searched data keys give trials different dev rows or labels, so their scores cannot be compared. "
            "Give a dev file in which every searched column is filled."
        )
    return datasets


def _sample_size(file: SearchFile, dataset: Dataset) -> int | None:
    """Only a search that plans its own time, on texts, samples unasked."""
    varies_data = set(file.space.keys) & set(file.space.base.keys_with(Role.ROWS))
    plans = file.settings.trials == "auto" and file.space.dimensions and "data.sample_rows" not in file.pinned
    is_large = len(dataset.train) > 2 * _TRIAL_ROWS and dataset.columns.text
    return _TRIAL_ROWS if plans and is_large and not varies_data else None


def _experiment(file: SearchFile, before: Definition | None) -> str:
    named = file.settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
    return named or (before.experiment if before else file.path.stem)


def make_plan(request: Request, local: bool) -> Plan:
    problems, name, stored = Problems(), None, None
    with problems.collect():
        name = request.study_name()
        stored = study.definition if (study := Study.find(name)) else None
    if stored and request.earlier and stored.started_from != request.earlier:
        raise InputError(f"The study {name} exists, and did not start from {request.earlier}. Choose another --name.")
    earlier = Study(request.earlier) if request.earlier and not stored else None
    file = read_search_file(request, problems, stored, earlier)
    settings, base = file.settings, file.space.base
    if not file.space.dimensions:
        # Without a space it is one tracked training, unless a stage is asked for by name.
        quiet = {} if settings.screen else {"confirm": None, "refit": bool(settings.refit)}
        settings = settings.model_copy(update={"trials": 1, **quiet})
    if base.data.fold_dev:
        problems.add("data.fold_dev leaves no dev set to rank trials on. Remove it, and set search.refit=true.")
    if local:
        with problems.collect():
            choose_placement(settings, base.train, this_machine())

    datasets, encoders = {}, Encoders([], file.space, [])
    with problems.collect():
        dataset = read_dataset(base.replace(ALL_ROWS))
        is_kept = stored and "data.sample_rows" not in file.pinned
        size = stored.base["data.sample_rows"] if stored and is_kept else _sample_size(file, dataset)
        base = base.replace({"data.sample_rows": base.data.sample_rows or size})
        for_trials = sampled(dataset, base.data.sample_rows)
        encoders = choose_encoders(replace(file, space=Space(base, file.space.dimensions)), for_trials, stored)
        datasets = _check_datasets(encoders.space, dataset, problems)
        if base.data.sample_rows and len(datasets) > 1:
            problems.add("data.sample_rows cannot go with a space that varies the data. Remove one of them.")
        if settings.refit and (dataset.problem.memberships(dataset.dev.targets)[1] >= dataset.problem.outputs).any():
            problems.add(
                "search.refit: dev has labels that train lacks. Add training rows with them, or remove the key."
            )
    problems.raise_if_any()

    assert name is not None
    space = encoders.space
    screened = [space.base.replace({"model.name": encoder}) for encoder in encoders.names]
    configs = [*_configs_to_check(space), *screened]
    folders = {str(folder): folder for config in configs for folder in config.local_folders().values()}
    fingerprints = [dataset.fingerprints for dataset in datasets.values()]
    definition = Definition(
        experiment=_experiment(file, earlier.definition if earlier else stored),
        base={**space.base.flat(), "train.metric": dataset.problem.choose_metric(base.train.metric)},
        dimensions=list(space.dimensions),
        settings=settings,
        data={part: "+".join(str(found[part]) for found in fingerprints) for part in fingerprints[0]},
        folders={path: folder_digest(folder) for path, folder in folders.items()},
        encoders=encoders.names,
        edition=file.edition,
        source=request.space_name,
        rows={split: len(rows) for split in SPLIT_NAMES if (rows := getattr(dataset, split))},
        started_from=stored.started_from if stored else request.earlier,
        defaults=stored.defaults if stored else {},
    )
    picks = file.asks_for_screen and "model.name" in space.keys
    return Plan(name, definition, datasets, folders, file.pinned, encoders.notes, encoders.downloaded_bytes, picks)
