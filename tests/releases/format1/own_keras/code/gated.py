"""A user's own Keras model, with a TensorFlow operation in it."""

from ray import tune

from tuneyard import KerasModel, SearchSpace


class Gated(KerasModel):
    def build(self, config):
        import keras
        import tensorflow as tf

        rows = keras.Input((self.n_inputs,))
        hidden = keras.layers.Dense(config["width"])(rows)
        gated = keras.layers.Lambda(lambda x: x * tf.sigmoid(x))(hidden)
        return keras.Model(rows, keras.layers.Dense(self.n_outputs)(gated))


SPACE = SearchSpace(
    model=Gated,
    params={"width": tune.grid_search([4]), "lr": 0.02},
    stop=6,
    data="sample:weather",
    target="temp",
    features="humid,pressure,wind_speed",
    dataset_size=4000,
)
