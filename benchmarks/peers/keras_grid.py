"""What the Keras peers share: the grid, the rows and the model."""

import numpy as np
import pandas as pd

WIDTHS, RATES, BATCH_SIZES, EPOCHS = [64, 128], [1e-4, 1e-3, 1e-2], [128, 256], 60


def load(folder):
    """Training and validation rows. Features and target are standardised, as Tuneyard's are."""
    train, val = (pd.read_csv(f"{folder}/{name}.csv") for name in ("train", "val"))
    scaled = [(frame - train.mean()) / train.std(ddof=0) for frame in (train, val)]
    return [
        (frame.drop(columns="y").to_numpy(np.float32), frame[["y"]].to_numpy(np.float32))
        for frame in scaled
    ]


def use_one_core():
    """Two trials run at once. TensorFlow's default of every core for each would slow both."""
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)


def build(width, lr, features):
    import keras

    hidden = [keras.layers.Dense(width, activation="relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((features,)), *hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(lr), "mse")
    return model
