"""Trees and networks on tables."""

from tuneyard.models.auto import AutoFamily
from tuneyard.trainables.base import ModelTrainable


class AutoTrainable(ModelTrainable):
    """Trains the learner that the trial's `family` names."""

    model_family = AutoFamily()
