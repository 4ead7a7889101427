"""Search over a Keras model of your own.

tuneyard examples/own_keras_model.py --data sales.csv --target revenue
"""

import keras
from ray import tune

from tuneyard import KerasModel, SearchSpace


class Gate(keras.layers.Layer):
    """Learns how much of each input to let through."""

    def build(self, input_shape):
        self.openness = self.add_weight(shape=(input_shape[-1],), initializer="ones")

    def call(self, inputs):
        return inputs * keras.ops.sigmoid(self.openness)


class GatedResNet(KerasModel):
    def build(self, config):
        inputs = keras.Input((self.n_inputs,))
        hidden = keras.layers.Dense(config["width"])(Gate()(inputs))
        for _ in range(config["blocks"]):
            branch = keras.layers.BatchNormalization(momentum=0.9)(hidden)
            branch = keras.layers.Dense(config["width"], activation="relu")(branch)
            hidden = hidden + keras.layers.Dropout(config["dropout"])(branch)
        return keras.Model(inputs, keras.layers.Dense(self.n_outputs)(hidden))


SPACE = SearchSpace(
    model=GatedResNet,
    params={
        "width": tune.choice([32, 64, 128]),
        "blocks": tune.randint(1, 4),
        "dropout": tune.uniform(0.0, 0.3),
        "lr": tune.loguniform(1e-4, 1e-2),
    },
    schedule="asha",
    trials=8,
    stop=27,
)
