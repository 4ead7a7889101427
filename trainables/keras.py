"""Keras models on tables."""

from tuneyard.models.keras.family import KerasFamily
from tuneyard.trainables.base import ModelTrainable


class KerasTrainable(ModelTrainable):
    """Trains the built-in MLP, or the space's `KerasModel`, on a table."""

    model_family = KerasFamily()
