"""The Keras grid in Ray Tune: a class Trainable, `fit`, a checkpoint per epoch, MLflow."""

from pathlib import Path

import keras_grid as grid
import ray
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback


class Mlp(tune.Trainable):
    def setup(self, config):
        import tensorflow as tf

        if tf.config.threading.get_intra_op_parallelism_threads() != 1:
            grid.use_one_core()
        self.train_rows, self.val_rows = grid.load(config["folder"])
        self.model = grid.build(config["width"], config["lr"], self.train_rows[0].shape[1])

    def step(self):
        fitted = self.model.fit(
            *self.train_rows, self.config["batch_size"], validation_data=self.val_rows, verbose=0
        )
        return {name: values[-1] for name, values in fitted.history.items()}

    def save_checkpoint(self, checkpoint_dir):
        self.model.save(Path(checkpoint_dir) / "model.keras")

    def load_checkpoint(self, checkpoint_dir):
        import keras

        self.model = keras.models.load_model(Path(checkpoint_dir) / "model.keras")


if __name__ == "__main__":
    here = Path.cwd()
    ray.init(num_cpus=2)
    results = tune.Tuner(
        Mlp,
        param_space={
            "folder": str(here),
            "width": tune.grid_search(grid.WIDTHS),
            "lr": tune.grid_search(grid.RATES),
            "batch_size": tune.grid_search(grid.BATCH_SIZES),
        },
        run_config=tune.RunConfig(
            storage_path=str(here / "ray"),
            stop={"training_iteration": grid.EPOCHS},
            checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1, num_to_keep=3),
            callbacks=[MLflowLoggerCallback(f"sqlite:///{here}/mlflow.db", experiment_name="grid")],
        ),
    ).fit()
    assert not results.errors
    print("score", min(result.metrics_dataframe["val_loss"].min() for result in results))
