"""Trees and networks on tables."""

from tuneyard.models.table.auto import AutoFamily
from tuneyard.trainables.base import ModelTrainable


class AutoTrainable(ModelTrainable):
    """Trains LightGBM, a forest or the built-in MLP, as the trial's `family` says."""

    model_family = AutoFamily()
