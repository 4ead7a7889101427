"""The Keras grid in KerasTuner: its distributed mode, with a chief and two workers."""

import os
import socket
import subprocess
import sys

import keras_grid as grid


def open_tuner(features):
    import keras_tuner

    class Mlp(keras_tuner.HyperModel):
        def build(self, hp):
            hp.Choice("batch_size", grid.BATCH_SIZES)
            width, lr = hp.Choice("width", grid.WIDTHS), hp.Choice("lr", grid.RATES)
            return grid.build(width, lr, features)

        def fit(self, hp, model, *args, **kwargs):
            return model.fit(*args, batch_size=hp.get("batch_size"), **kwargs)

    return keras_tuner.GridSearch(Mlp(), objective="val_loss", directory=".", project_name="grid")


def work():
    grid.use_one_core()
    train, val = grid.load(".")
    tuner = open_tuner(train[0].shape[1])
    tuner.search(*train, epochs=grid.EPOCHS, validation_data=val, verbose=0)
    if os.environ["KERASTUNER_TUNER_ID"] != "chief":
        print("score", tuner.oracle.get_best_trials()[0].score, flush=True)


def launch():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    oracle = os.environ | {"KERASTUNER_ORACLE_IP": "127.0.0.1", "KERASTUNER_ORACLE_PORT": port}
    chief, *workers = (
        subprocess.Popen([sys.executable, __file__], env=oracle | {"KERASTUNER_TUNER_ID": name})
        for name in ("chief", "tuner0", "tuner1")
    )
    failed = [worker for worker in workers if worker.wait()]
    chief.kill()  # It would idle for a while longer, which is not held against it.
    sys.exit(bool(failed))


if __name__ == "__main__":
    work() if "KERASTUNER_TUNER_ID" in os.environ else launch()
