"""Search over a small convolutional network, on arrays: scikit-learn's 8 x 8 images of digits.

python examples/convolutional.py
tuneyard examples/convolutional.py --data images.npz   # Saved by np.savez(file, x=..., y=...).
"""

import keras
from ray import tune
from sklearn.datasets import load_digits

import tuneyard


class ConvNet(tuneyard.KerasModel):
    def build(self, config):
        return keras.Sequential(
            [
                keras.Input(self.input_shape),
                keras.layers.Conv2D(config["filters"], 3, activation="relu"),
                keras.layers.MaxPooling2D(),
                keras.layers.Flatten(),
                keras.layers.Dense(self.n_outputs),
            ]
        )


SPACE = tuneyard.SearchSpace(
    model=ConvNet,
    params={
        "filters": tune.grid_search([16, 32]),
        "lr": tune.grid_search([3e-3, 1e-2]),
        "batch_size": 64,
    },
    stop=15,
)

if __name__ == "__main__":
    digits = load_digits()
    images = digits.images[..., None] / 16
    results = tuneyard.search(SPACE, data=(images, digits.target))
    print(tuneyard.load(results.folder).predict(images[:5]))
