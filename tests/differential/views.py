"""What a user can see of a finished search, as plain data that does not depend on time or place."""

import builtins
import pickle
from pathlib import Path

from ray.tune import Callback, TuneError

from differential.trainables import MESSAGE

CLOCKS = {"date", "timestamp", "time_this_iter_s", "time_total_s", "time_since_restore"}
# The tag is a label for printing, which Ray builds from hashes of its own and drops at a retry.
VARYING = CLOCKS | {"hostname", "node_ip", "pid", "trial_id", "logdir", "experiment_tag"}
LOGS = {"params.json", "params.pkl", "progress.csv", "result.json", "error.txt", "error.pkl"}
EVENTS = "events.out.tfevents"
ERROR_CLASSES = [TuneError] + [
    value
    for value in vars(builtins).values()
    if isinstance(value, type) and issubclass(value, Exception)
]


def grid_view(grid, metric="score", history=True, sort_by=None):
    """The view of a ResultGrid.

    Without `history`, each `metrics_dataframe` is left out: Ray repeats rows after a retry.
    `sort_by` names a config key to order the trials by: Ray reorders them when it restores.
    """
    results = sorted(grid, key=lambda result: result.config[sort_by]) if sort_by else list(grid)
    return {
        "winner": attempt(lambda: grid.get_best_result().config),
        "epochs": [(result.metrics or {}).get("training_iteration") for result in results],
        "scores": [(result.metrics or {}).get(metric) for result in results],
        "kept": [[epoch for epoch, _ in kept_view(result)] for result in results],
        "trials": [result_view(result, metric, history) for result in results],
        "num_errors": grid.num_errors,
        "num_terminated": grid.num_terminated,
    }


def result_view(result, metric="score", history=True):
    return {
        "config": result.config,
        "last result": steady(result.metrics),
        "history": column(result.metrics_dataframe, metric) if history else None,
        "checkpoint": checkpoint_view(result.checkpoint),
        "best_checkpoints": kept_view(result),
        "folder": folder_view(result.path),
        "error": error_view(result.error),
    }


def kept_view(result):
    return [
        (metrics.get("training_iteration"), checkpoint_view(checkpoint))
        for checkpoint, metrics in result.best_checkpoints or []
    ]


def checkpoint_view(checkpoint):
    """The contents of each file in a checkpoint, by name."""
    if checkpoint is None:
        return None
    with checkpoint.as_directory() as folder:
        return contents(Path(folder))


def folder_view(path):
    """The names in a trial's folder, with the contents of what the script itself put there."""
    seen = {}
    for entry in Path(path).iterdir():
        if entry.name.startswith(EVENTS):
            seen[EVENTS] = None
        elif entry.name in LOGS or entry.name.startswith("checkpoint_"):
            seen[entry.name] = None
        else:
            seen[entry.name] = contents(entry)
    return seen


def contents(path):
    if path.is_dir():
        return {entry.name: contents(entry) for entry in path.iterdir()}
    return pickle.loads(path.read_bytes()) if path.suffix == ".pkl" else path.read_text()


def error_view(error):
    """Which ordinary `except` clauses catch an error, and whether it has the trial's message."""
    if error is None:
        return None
    classes = {kind.__name__ for kind in ERROR_CLASSES if isinstance(error, kind)}
    return {"is": sorted(classes - {"Exception"}), "has message": MESSAGE in str(error)}


def attempt(call):
    """What `call` returns, or the classes of the error that it raises."""
    try:
        return call()
    except Exception as error:
        return {"raises": error_view(error)["is"]}


def steady(metrics):
    """A result without its clock, host and id fields."""
    if metrics is None:
        return None
    return {name: value for name, value in metrics.items() if name not in VARYING}


def column(frame, name):
    return frame[name].tolist() if frame is not None and name in frame else None


def frame_view(frame):
    return {name: frame[name].tolist() for name in frame if name not in VARYING}


class Recorder(Callback):
    """Lists its calls during a search of `flaky`, and writes a file for each complete trial."""

    def __init__(self):
        self.calls = []

    def note(self, hook, trial, *details):
        self.calls.append((hook, trial.config["fail_at"], *details))

    def on_trial_start(self, iteration, trials, trial, **info):
        self.note("start", trial)

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.note("result", trial, result["training_iteration"], result["score"])

    def on_checkpoint(self, iteration, trials, trial, checkpoint, **info):
        self.note("checkpoint", trial, checkpoint_view(checkpoint))

    def on_trial_complete(self, iteration, trials, trial, **info):
        self.note("complete", trial, trial.last_result["score"])
        Path(trial.local_path, "summary.txt").write_text(str(trial.last_result["score"]))

    def on_trial_recover(self, iteration, trials, trial, **info):
        self.note("recover", trial)

    def on_trial_error(self, iteration, trials, trial, **info):
        self.note("error", trial)

    def on_experiment_end(self, trials, **info):
        self.calls.append(("end", [trial.status for trial in trials]))

    def view(self):
        return {"calls": self.calls, "hooks": " ".join(call[0] for call in self.calls)}


def leaves(value, path=""):
    """Flattens a view to {path: repr}, so that NaN equals NaN and 1 differs from 1.0 and True."""
    if isinstance(value, dict) and value:
        children = {f"{path}[{key!r}]": child for key, child in value.items()}
    elif isinstance(value, list) and value:
        children = {f"{path}[{index}]": child for index, child in enumerate(value)}
    else:
        return {path: repr(value)}
    return {
        name: text for at, child in children.items() for name, text in leaves(child, at).items()
    }
