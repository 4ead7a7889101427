"""Runs the controller against a pretend worker, with no Ray cluster, in milliseconds."""

import random
from contextlib import closing, contextmanager

from tuneyard.core.domains import Choice, Range
from tuneyard.core.manifest import MANIFEST
from tuneyard.decisions.controller import Controller
from tuneyard.decisions.records import Committed, Exported
from tuneyard.decisions.sources import RepeatedFinalists, SampledTrials
from tuneyard.decisions.tasks import TaskResult
from tuneyard.engine.plan import settle_shortlist
from tuneyard.spec.search_spec import Code, SearchSpec
from tuneyard.store import storage
from tuneyard.store.checkpoints import DamagedCheckpoint
from tuneyard.store.folder import SearchFolder
from tuneyard.store.writing import FolderStore

RANGES = {"x": Range(low=0, high=1), "width": Choice(values=[[1], [2], [2, 2]])}


def make_spec(**fields):
    usual = {"id": "0", "space": "s", "code": Code(trainable="m:T"), "params": RANGES}
    usual |= {"metric": "val_loss", "schedule": "asha", "sampler": "random", "trials": 12}
    return SearchSpec(**usual | {"stop": 9} | fields)


def make_folder(path, **fields):
    storage.make_folder(path)
    folder = SearchFolder(path)
    folder.write_spec(make_spec(**fields))
    return folder


def bowl(task, epoch):
    noise = random.Random(f"{task.trial.seed}/{epoch}").random()
    return (task.trial.config["x"] - 0.3) ** 2 + 1 / epoch + 0.05 * noise


def stretch(folder, task, epoch, score, stop):
    """What a worker reports next: at most two epochs, and never past a rung."""
    for part in ("best", "last") if task.task == "train" else ("best",):
        if task.checkpoint and (task.task == "export" or epoch == task.checkpoint.epoch):
            try:
                with folder.checkpoints.open(task.checkpoint, part):
                    pass
            except DamagedCheckpoint:
                return TaskResult(damaged=task.checkpoint)
    if task.task == "export":
        with folder.new_best() as best:
            (best / MANIFEST).write_text("{}")
            (best / "weights").write_text(str(task.key))
        return TaskResult(exported=Exported(trial=task.trial.number, epoch=task.trial.best_epoch))
    commit = Committed(trial=task.trial.number, rows=[])
    trial, rungs, at_rung = task.trial, task.rungs.model_copy(), False
    for earlier in range(1, epoch + 1):
        rungs.take(earlier)
    while not commit.rows or not (epoch % 2 == 0 or at_rung or commit.ending):
        epoch += 1
        at_rung = rungs.take(epoch)
        try:
            commit.rows.append({"epoch": epoch, "val_loss": score(task, epoch)})
        except ValueError as error:
            commit.ending, commit.error = "failed", str(error)
            return TaskResult(epochs=commit)
        last = trial.rewound_from if trial.earlier_ending else stop
        commit.ending = "stop" if epoch >= last else None
        if commit.rows[-1]["val_loss"] is None:
            commit.ending = "diverged"
            return TaskResult(epochs=commit)

    def fill(path):
        (path / "weights").write_text(f"{task.key} {epoch}")

    commit.checkpoint = folder.checkpoints.write(task.key, epoch, {"best": fill, "last": fill}, {})
    return TaskResult(epochs=commit, can_pause=True)


@contextmanager
def begun(folder, source=SampledTrials, warn=print):
    """The controller of a new run. `source` is called with the state."""
    with closing(FolderStore(folder)) as store:
        state = folder.read_state()
        controller = Controller(state, store, source(state), warn)
        controller.begin([])
        yield controller


def simulate(folder, score=bowl, reports=None, workers=1, warnings=None, source=SampledTrials):
    """Runs the search, or abandons it after so many reports. Returns the epochs that it ran."""
    ran = 0
    with begun(folder, source, ([] if warnings is None else warnings).append) as controller:
        while True:
            while len(controller.running) < workers and controller.next_task():
                pass
            if not controller.running:
                controller.finish()
                return ran
            for key, task in list(controller.running.items()):
                report = stretch(
                    folder, task, controller.state.find(key).epoch, score, controller.spec.stop
                )
                if reports == 0:
                    return ran  # Killed with a checkpoint on disk that the journal does not name.
                reports = None if reports is None else reports - 1
                ran += len(report.epochs.rows) if report.epochs else 0
                controller.receive(key, report)


def simulate_confirm(folder, score=bowl, top=None, seeds=None, reports=None, workers=1):
    listed, _ = settle_shortlist(folder.read_state(), top, seeds)
    return simulate(
        folder, score, reports, workers, source=lambda state: RepeatedFinalists(state, listed)
    )


def outcome(folder):
    """All that must not depend on interruptions."""
    state = folder.read_state()
    trials = [(t.number, t.config, t.seed, t.history, t.ending) for t in state.trials.values()]
    return trials, (state.export.trial, state.export.epoch)


def checkpoint_names(folder):
    return sorted(path.name for path in folder.checkpoints.folder.iterdir())
