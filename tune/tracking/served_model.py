"""The script that MLflow stores with a logged model and runs to load it. It needs only `cls_core`."""

from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel


class Classifier(PythonModel):
    """A table of texts or of a graph's nodes in, a table of labels and scores out."""

    def load_context(self, context: Any) -> None:
        import cls_core

        # In fp32 an answer does not depend on the other rows of its request.
        self.predictor = cls_core.load(context.artifacts["model"], precision="fp32")
        self.columns = context.model_config["columns"]

    def predict(self, context: Any, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        rows = model_input.to_dict("records")
        inputs = [[row.get(name) for name in self.columns] for row in rows] if self.columns else rows
        # MLflow gives every parameter a value, and 0 stands for not asked.
        options: dict[str, Any] = {name: (params or {}).get(name) or None for name in ("top_k", "min_precision")}
        predictions = self.predictor.predict(inputs, **options)
        return pd.DataFrame(list(predictions), columns=None if predictions else ["label", "score"], dtype=object)


set_model(Classifier())
