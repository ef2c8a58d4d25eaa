"""The script that MLflow stores with a logged model and runs to load it. It needs only its copy of `cls_core`."""

import importlib
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel


@cache
def _thread(_process: int) -> ThreadPoolExecutor:
    """Torch keeps a team of threads for each thread that calls it, and several teams slow each other down.

    It is one for each process, since a fork inherits no thread.
    """
    return ThreadPoolExecutor(1)


class Classifier(PythonModel):
    """A table of texts or of a graph's nodes in, a table of labels and scores out."""

    def load_context(self, context: Any) -> None:
        # The code that was logged with this model.
        self.package = importlib.import_module(context.model_config["package"])
        # In fp32 an answer does not depend on the other rows of its request.
        loader = context.model_config["loader"]
        load = partial(self.package.load, precision="fp32") if loader == "load" else self.package.load_onnx
        self.predictor = _thread(os.getpid()).submit(load, context.artifacts["model"]).result()
        self.columns = context.model_config["columns"]

    def predict(self, context: Any, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        names = model_input.columns.tolist()
        # MLflow has dropped the columns that the signature lacks, and lets optional ones be absent.
        if missing := [name for name in self.columns if name not in names]:
            raise MlflowException.invalid_parameter_value(
                f"The request lacks the column(s) {missing}. Send all of {self.columns}, with null for an empty one."
            )
        rows = [dict(zip(names, cells, strict=True)) for cells in model_input.to_numpy(object)]
        inputs = [[row.get(name) for name in self.columns] for row in rows] if self.columns else rows
        # MLflow gives every parameter a value, and 0 or an empty text stands for not asked.
        options: dict[str, Any] = {name: value for name, value in (params or {}).items() if value}
        # A label may hold a comma, but hardly a line break.
        options.update({"min_recall": options["min_recall"].splitlines()} if "min_recall" in options else {})
        try:
            predictions = _thread(os.getpid()).submit(self.predictor.predict, inputs, **options).result()
        except self.package.InputError as error:
            # The server passes on the message of its own errors only.
            raise MlflowException.invalid_parameter_value(str(error)) from error
        return pd.DataFrame(list(predictions), columns=None if predictions else ["label", "score"], dtype=object)


set_model(Classifier())
