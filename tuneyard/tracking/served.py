"""The file that MLflow runs to load a logged winner."""

import pkgutil
from pathlib import Path

import mlflow


class Winner(mlflow.pyfunc.PythonModel):
    def load_context(self, context: mlflow.pyfunc.PythonModelContext) -> None:
        open_export = pkgutil.resolve_name("tuneyard.models.exported:open_export")
        self._predictor = open_export(Path(context.artifacts["best"]))

    # MLflow would take annotations here for a schema.
    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        return self._predictor.predict(model_input)


mlflow.models.set_model(Winner())
