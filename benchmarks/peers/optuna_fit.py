"""The Keras grid in Optuna: `fit`, in two processes that share a journal file."""

import itertools
import multiprocessing

import keras_grid as grid
import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

SPACE = {"width": grid.WIDTHS, "lr": grid.RATES, "batch_size": grid.BATCH_SIZES}
POINTS = [dict(zip(SPACE, point, strict=True)) for point in itertools.product(*SPACE.values())]


def open_study():
    storage = JournalStorage(JournalFileBackend("optuna.log"))
    return optuna.create_study(study_name="grid", storage=storage, load_if_exists=True)


def work(_):
    import keras

    grid.use_one_core()
    train, val = grid.load(".")

    def objective(trial):
        keras.backend.clear_session()
        width, lr, batch_size = (trial.suggest_categorical(*item) for item in SPACE.items())
        model = grid.build(width, lr, train[0].shape[1])
        fitted = model.fit(*train, batch_size, grid.EPOCHS, validation_data=val, verbose=0)
        return min(fitted.history["val_loss"])

    study = open_study()
    while study.get_trials(states=[optuna.trial.TrialState.WAITING]):
        study.optimize(objective, n_trials=1)


if __name__ == "__main__":
    study = open_study()
    # GridSampler may give one point to both processes, which would add to Optuna's time.
    for point in POINTS:
        study.enqueue_trial(point)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.map(work, range(2), chunksize=1)
    print("score", open_study().best_value)
