"""The class that users subclass to search over their own Keras model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tuneyard.core.family import Config

if TYPE_CHECKING:
    import keras


class KerasModel:
    """Builds one trial's network. Override `build`, and pass the class as `SearchSpace(model=...)`.

    Attributes:
        n_inputs: The width of the float matrix that the network takes.
        input_shape: The shape of one row: that of an image or a sequence, or `(n_inputs,)`.
        n_outputs: The width of the matrix that it returns: one value per target, or one logit
            per class.
        task: "regression" or "classification".
    """

    def __init__(self, *, n_inputs: int, n_outputs: int, task: str) -> None:
        self.n_inputs = n_inputs
        self.input_shape: tuple[int, ...] = (n_inputs,)
        self.n_outputs = n_outputs
        self.task = task

    def build(self, config: Config) -> keras.Model:
        """A new network for these hyperparameters. The default is a multilayer perceptron."""
        from tuneyard.models.keras.network import mlp

        return mlp(self.n_inputs, self.n_outputs, config)
