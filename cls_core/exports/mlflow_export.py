"""A model folder or an ONNX export as an MLflow model, with its own copy of the code that runs it."""

import json
import re
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cls_core.runtime.files import digest, read_folder, write_files
from cls_core.runtime.patching import environment
from cls_core.tasks.saved_model import WEIGHTS, Description, read_description

_REQUIREMENTS = (
    *("cachetools", "chardet", "filelock", "html-text", "mlflow", "numpy", "pandas", "platformdirs", "pyarrow"),
    *("pydantic", "rich", "ruamel.yaml", "scipy", "tokenizers"),
)
# By the function of `cls_core` that opens the model.
_RUNTIMES = {"load": ("safetensors", "torch", "transformers"), "load_onnx": ("onnxruntime",)}
_IMPORT = re.compile(rb"from cls_core\b")
WEIGHTS_PATH = Path("artifacts") / "model" / WEIGHTS


def _signature(description: Description, columns: list[str]) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, Array, ColSpec, DataType, ParamSchema, ParamSpec, Schema

    problem = description.problem
    kinds = {bool: DataType.boolean, int: DataType.long, float: DataType.double, str: DataType.string}
    label: Any = kinds[type(problem.names[0])] if problem.names else DataType.double
    score: Any = DataType.double
    if problem.takes_several:
        label, score = Array(label), Array(score)
    outputs: list[Any] = [ColSpec(label, "label", required=False), ColSpec(score, "score", required=False)]
    # Of several text columns a row needs only one, and MLflow allows null in optional columns alone.
    inputs: list[Any] = [ColSpec(DataType.string, name, required=len(columns) == 1) for name in columns]
    for attribute in description.columns.attributes:
        inputs[attribute.position] = ColSpec(AnyType(), columns[attribute.position], required=False)
    if not columns:
        inputs = [ColSpec(DataType.string, "id"), ColSpec(Array(DataType.double), "features")]
        inputs.append(ColSpec(Array(DataType.string), "neighbours"))
        outputs.insert(0, ColSpec(DataType.string, "id"))
    params = [ParamSpec("top_k", DataType.long, 0), ParamSpec("min_precision", DataType.double, 0.0)]
    params.append(ParamSpec("min_recall", DataType.string, ""))
    return ModelSignature(Schema(inputs), Schema(outputs), ParamSchema(params))


def _copy_code(scratch: Path) -> Path:
    """`cls_core` under a name that is made from its content, so that models of several releases load in one process."""
    files = {name: content for name, content in read_folder(Path(__file__).parents[1]).items() if ".pyc" not in name}
    package = f"cls_core_{digest({name: content.decode() for name, content in files.items()})}"
    renamed = {name: _IMPORT.sub(f"from {package}".encode(), content) for name, content in files.items()}
    write_files(scratch / package, renamed)
    return scratch / package


def _input_columns(description: Description) -> list[str]:
    columns = description.columns
    if columns.attributes or not any(isinstance(name, int) for name in columns.text):
        return list(map(str, columns.text))
    return ["text", "text_pair"] if columns.is_pair else ["text"]


def _save(description: Description, scratch: Path, loader: str, **options: Any) -> Path:
    """With the folder `model` under `scratch` as its artifact."""
    from mlflow.pyfunc import save_model

    columns, code = _input_columns(description), _copy_code(scratch)
    with warnings.catch_warnings(action="ignore"):
        save_model(
            str(scratch / "built"),
            python_model=str(Path(__file__).with_name("served_model.py")),
            artifacts={"model": str(scratch / "model")},
            code_paths=[str(code)],
            model_config={"columns": columns, "package": code.name, "loader": loader},
            signature=_signature(description, columns),
            # A local label such as +cpu is on no index.
            pip_requirements=[f"{n}=={version(n).partition('+')[0]}" for n in (*_REQUIREMENTS, *_RUNTIMES[loader])],
            **options,
        )
    return scratch / "built"


def write_mlflow_model(folder: Path, scratch: Path, run_id: str, model_id: str) -> Path:
    """Into a folder under `scratch`, without its weights, which MLflow would copy where a link will do."""
    from mlflow.models import Model

    shutil.copytree(folder, scratch / "model", ignore=shutil.ignore_patterns(WEIGHTS))
    return _save(read_description(folder), scratch, "load", mlflow_model=Model(run_id=run_id, model_id=model_id))


def _readme(description: Description, notes: Sequence[str]) -> str:
    """Users' words stand in indented blocks, where nothing in them is read as markup."""
    request = json.dumps({"dataframe_records": [dict.fromkeys(_input_columns(description), "...")]})
    attributes = (
        " This model also takes `attributes`, and words for them before the text. Use one of the ways above, which "
        "make both from the columns."
    )
    sections = [
        f"# A {description.problem.kind.replace('_', '-')} text model for ONNX Runtime, trained with clstune",
        "It is an MLflow model that needs no torch. In this folder:",
        "    pip install -r requirements.txt\n    mlflow models serve -m . --env-manager local --port 5001",
        "POST this as `application/json` to `http://127.0.0.1:5001/invocations`, for a `label` and a `score`:",
        f"    {request}",
        '`"params"` may hold `top_k`, and `min_recall` as `CLASS=R`. For a container:',
        "    mlflow models generate-dockerfile -m . -d ../image",
        "With clstune, `clstune predict . FILE` labels a file.",
        "Alone, `model.onnx` takes the output of `tokenizer.json`, and gives `scores` in the order of `labels.json`."
        + attributes * bool(description.columns.attributes),
        *(f"    {note}" for note in notes),
    ]
    return "\n\n".join(sections) + "\n"


def make_servable(export: Path, description: Description, notes: Sequence[str]) -> None:
    """Add MLflow's files, and a README with the `notes`, to the folder of an ONNX export."""
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"}
    with tempfile.TemporaryDirectory() as scratch, environment(quiet):
        from mlflow.models import Model

        Path(scratch, "model").mkdir()
        built = _save(description, Path(scratch), "load_onnx")
        shutil.copytree(
            built, export, dirs_exist_ok=True, ignore=shutil.ignore_patterns("artifacts"), copy_function=shutil.copyfile
        )
    # The graph stays at the top of the folder, where programs that know nothing of MLflow look for it.
    model = Model.load(str(export))
    model.flavors["python_function"].update(artifacts={"model": {"path": "."}}, model_code_path="served_model.py")
    model.save(str(export / "MLmodel"))
    (export / "README.md").write_text(_readme(description, notes), encoding="utf-8")
