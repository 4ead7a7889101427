"""The kinds of target. Each scores a model's outputs, and turns them into predictions."""

from typing import Annotated, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field

from tuneyard.data.metrics import (
    class_metrics,
    class_scores,
    log_softmax,
    number_metrics,
    number_scores,
)
from tuneyard.hooks import Scores


class NumberTargets(BaseModel):
    """Standardised, so that each weighs the same in the loss."""

    task: Literal["regression"] = "regression"
    names: list[str]
    means: list[float]
    deviations: list[float]

    @classmethod
    def fit(cls, names: list[str], values: np.ndarray) -> Self:
        return cls(
            names=names, means=values.mean(axis=0).tolist(), deviations=values.std(axis=0).tolist()
        )

    @property
    def n_outputs(self) -> int:
        return len(self.names)

    @property
    def metrics(self) -> list[str]:
        return ["loss", *number_metrics(self.names)]

    def standardise(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.means) / self.deviations).astype(np.float32)

    def scores(self, targets: np.ndarray, outputs: np.ndarray) -> Scores:
        if not np.isfinite(outputs).all():
            return dict.fromkeys(self.metrics, float("nan"))
        loss = float(np.square(outputs - targets).mean())
        return {"loss": loss} | number_scores(
            self._units(targets), self._units(outputs), self.names
        )

    def decode(self, outputs: np.ndarray, index: pd.Index | None) -> pd.DataFrame:
        several = len(self.names) > 1
        columns = [f"prediction_{name}" if several else "prediction" for name in self.names]
        return pd.DataFrame(self._units(outputs), index=index, columns=columns)

    def _units(self, standardised: np.ndarray) -> np.ndarray:
        return standardised * np.array(self.deviations) + np.array(self.means)


class ClassTarget(BaseModel):
    task: Literal["classification"] = "classification"
    names: list[str]
    labels: list[str] | list[bool] | list[int]

    @property
    def n_outputs(self) -> int:
        return len(self.labels)

    @property
    def metrics(self) -> list[str]:
        return ["loss", *class_metrics(len(self.labels))]

    def scores(self, targets: np.ndarray, outputs: np.ndarray) -> Scores:
        if not np.isfinite(outputs).all():
            return dict.fromkeys(self.metrics, float("nan"))
        logs = log_softmax(outputs)
        loss = float(-logs[np.arange(len(targets)), targets].mean())
        return {"loss": loss} | class_scores(targets, np.exp(logs))

    def decode(self, outputs: np.ndarray, index: pd.Index | None) -> pd.DataFrame:
        labels = pd.Series(self.labels).array.take(outputs.argmax(axis=1))
        confidence = np.exp(log_softmax(outputs).max(axis=1))
        return pd.DataFrame({"prediction": labels, "confidence": confidence}, index=index)


Target = Annotated[NumberTargets | ClassTarget, Field(discriminator="task")]
