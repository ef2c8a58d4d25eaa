"""Logs a study's winner as an MLflow model, and registers it."""

import re
import shutil
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cls_core
from cls_core.runtime.files import PARTIAL_SUFFIX, digest, link_or_copy, read_folder, write_files
from cls_core.tasks.saved_model import WEIGHTS, Description, read_description
from tune.study.record import Study
from tune.study.runs import Kind, Run
from tune.tracking.local_store import local_folder
from tune.tracking.tracked_runs import PARENT
from tune.tracking.tracker import Tracker

_REQUIREMENTS = (
    *("cachetools", "chardet", "filelock", "mlflow", "numpy", "pandas", "pyarrow", "pydantic", "rich"),
    *("ruamel.yaml", "safetensors", "scipy", "tokenizers", "torch", "transformers"),
)
_IMPORT = re.compile(rb"from cls_core\b")
_WEIGHTS = Path("artifacts") / "model" / WEIGHTS


def _signature(description: Description, columns: list[str]) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types.schema import Array, ColSpec, DataType, ParamSchema, ParamSpec, Schema

    problem = description.problem
    kinds = {bool: DataType.boolean, int: DataType.long, float: DataType.double, str: DataType.string}
    label: Any = kinds[type(problem.names[0])] if problem.names else DataType.double
    score: Any = DataType.double
    if problem.takes_several:
        label, score = Array(label), Array(score)
    outputs: list[Any] = [ColSpec(label, "label", required=False), ColSpec(score, "score", required=False)]
    # Of several text columns a row needs only one, and MLflow allows null in optional columns alone.
    inputs: list[Any] = [ColSpec(DataType.string, name, required=len(columns) == 1) for name in columns]
    if not columns:
        inputs = [ColSpec(DataType.string, "id"), ColSpec(Array(DataType.double), "features")]
        inputs.append(ColSpec(Array(DataType.string), "neighbours"))
        outputs.insert(0, ColSpec(DataType.string, "id"))
    params = [ParamSpec("top_k", DataType.long, 0), ParamSpec("min_precision", DataType.double, 0.0)]
    return ModelSignature(Schema(inputs), Schema(outputs), ParamSchema(params))


def _copy_code(scratch: Path) -> Path:
    """`cls_core` under a name that is made from its content, so that models of several releases load in one process."""
    files = {
        name: content for name, content in read_folder(Path(cls_core.__file__).parent).items() if ".pyc" not in name
    }
    package = f"cls_core_{digest({name: content.decode() for name, content in files.items()})}"
    renamed = {name: _IMPORT.sub(f"from {package}".encode(), content) for name, content in files.items()}
    write_files(scratch / package, renamed)
    return scratch / package


def _build(folder: Path, scratch: Path, run_id: str, model_id: str) -> Path:
    """The model without its weights, which MLflow would copy where a link will do."""
    from mlflow.models import Model
    from mlflow.pyfunc import save_model

    description = read_description(folder)
    columns = [str(name) for name in description.columns.text]
    if any(isinstance(name, int) for name in description.columns.text):
        columns = ["text", "text_pair"] if len(columns) == 2 else ["text"]
    shutil.copytree(folder, scratch / "model", ignore=shutil.ignore_patterns(WEIGHTS))
    code = _copy_code(scratch)
    with warnings.catch_warnings(action="ignore"):
        save_model(
            str(scratch / "built"),
            python_model=str(Path(__file__).with_name("served_model.py")),
            artifacts={"model": str(scratch / "model")},
            code_paths=[str(code)],
            model_config={"columns": columns, "package": code.name},
            signature=_signature(description, columns),
            # A local label such as +cpu is on no index.
            pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in _REQUIREMENTS],
            mlflow_model=Model(run_id=run_id, model_id=model_id),
        )
    return scratch / "built"


def _log(study: Study, tracker: Tracker, tags: dict[str, str]) -> Any:
    from mlflow.entities import LoggedModelOutput

    client, run_id, folder = tracker.client, tracker.run_id(PARENT), study.folder / "model"
    model = client.create_logged_model(tracker.experiment_id, "model", source_run_id=run_id, tags=tags)
    local = local_folder(model.artifact_location)
    with tempfile.TemporaryDirectory(dir=study.folder, prefix=".", suffix=PARTIAL_SUFFIX) as scratch:
        built = _build(folder, Path(scratch), run_id, model.model_id)
        if local is None:
            link_or_copy(folder / WEIGHTS, built / _WEIGHTS)
        client.log_model_artifacts(model.model_id, str(built))
    if local is not None:
        link_or_copy(folder / WEIGHTS, local / _WEIGHTS)
    client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step=len(study.trials))])
    return client.finalize_logged_model(model.model_id, "READY")


def _holds(model: Any, tags: dict[str, str], delivered: Run) -> bool:
    """A model without the tag `weights` is of format 1, where a trial's own weights were delivered."""
    by_trial = model.tags.get("trial") == tags["trial"] and delivered.kind is Kind.TRIAL
    return model.tags["weights"] == tags["weights"] if "weights" in model.tags else by_trial


def _registered(tracker: Tracker, model: Any, name: str) -> str:
    """The URI of the model's version under that name."""
    from mlflow.exceptions import MlflowException

    client = tracker.client
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if "ALREADY_EXISTS" not in error.error_code:
            raise
    found = next((v for v in client.search_model_versions(f"name = '{name}'") if model.model_id in str(v.source)), None)
    found = found or client.create_model_version(name, model.model_uri, tracker.run_id(PARENT), model_id=model.model_id)
    return f"models:/{name}/{found.version}"


def log_winner(study: Study, tracker: Tracker) -> str | None:
    """The model's URI. Safe to repeat."""
    winner, delivered, client = study.winner(), study.delivered(), tracker.client
    if winner is None or delivered is None:
        return None
    run_id, trial = tracker.run_id(PARENT), winner.name if winner.number is None else str(winner.number)
    # A run that was cut and then trained to its end keeps its name, but not its time.
    tags = {"study": study.name, "trial": trial, "weights": str(delivered.outcome and delivered.outcome.recorded)}
    logged = client.search_logged_models([tracker.experiment_id], f"source_run_id = '{run_id}'")
    current = next((m for m in logged if str(m.status) == "READY" and _holds(m, tags, delivered)), None)
    current = current or _log(study, tracker, tags)

    name = study.settings.register_as
    superseded = [model for model in logged if model.model_id != current.model_id]
    if tracker.has_unity_catalog:
        # It lists versions by name only, so it cannot tell whether a superseded model is in use.
        return _registered(tracker, current, name) if name else current.model_uri
    versions = client.search_model_versions() if superseded else []

    def versions_of(model: Any) -> list[Any]:
        return [v for v in versions if model.model_id in str(v.source) or f"runs:/{run_id}" in str(v.source)]

    for model in superseded:
        # A registered model may be in use, so it stays.
        if not versions_of(model):
            client.delete_logged_model(model.model_id)
            if (local := local_folder(model.artifact_location)) and local.is_relative_to(Path.cwd()):
                shutil.rmtree(local, ignore_errors=True)
    return _registered(tracker, current, name) if name else current.model_uri
