"""Runs what a `Tuner` was given for the driver: its searcher, its stopper and its callbacks."""

import copy
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback

from tuneyard.core.credentials import is_masked
from tuneyard.core.s3 import Place, place
from tuneyard.core.scratch import lasting_scratch, passing_folder
from tuneyard.core.usercode import live_config
from tuneyard.decisions import records
from tuneyard.decisions.observer import Observer
from tuneyard.decisions.records import Checkpoint
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.engine.pickling import is_stale
from tuneyard.errors import InputError, SearchFailed
from tuneyard.launch.tuner.errors import write_error
from tuneyard.launch.tuner.results import TrialView
from tuneyard.launch.tuner.searchers import Searcher
from tuneyard.report.terminal import Terminal
from tuneyard.spec.space import StoredSpace
from tuneyard.store.folder import OWN_NAMES, SearchFolder
from tuneyard.store.trial_files import copy_into, listing
from tuneyard.tracking.tensorboard import EVENT_FILE, write_events

Namer = Callable[[Any], str] | None


class RayObserver(Observer):
    """Calls Ray's searcher, stopper and callbacks as Tune would.

    It is pickled with its space, before the search begins. The defaults below also serve a pickle
    of format 2, which lacks those attributes.
    """

    searcher: Searcher | None = None
    namers: tuple[Namer, Namer] = None, None
    """The functions that name a trial and its folder."""
    writes_logs = False
    """Whether each trial's folder gets the files of Ray's default loggers."""

    def __init__(self, space: StoredSpace, run_config: tune.RunConfig) -> None:
        self._space = space
        self.use(run_config)

    def use(self, run_config: tune.RunConfig) -> None:
        """Takes its callbacks and its stopper."""
        stop = None if isinstance(run_config.stop, dict) else run_config.stop
        if stop and (isinstance(stop, type) or not callable(stop)):
            raise InputError("RunConfig's stop takes a dict, a function or an instance of Stopper.")
        self._callbacks, self._stopper = list(run_config.callbacks or []), stop

    def begin(self, state: SearchState, folder: str) -> None:
        self._state, self._folder = state, SearchFolder(place(folder))
        self._views: dict[int, TrialView] = {}
        self._is_first_run = not state.trials
        self._steps, self._logged = itertools.count(), set[int]()
        self._stopper_saw = Counter[int]()
        """How many of each trial's epochs the stopper has been shown."""
        path = self._folder.path
        on_disk = path if isinstance(path, Path) else lasting_scratch() / state.spec.id
        self._staging = on_disk / "callbacks"
        if state.spec.params.keys() & set(state.spec.typed):
            self.searcher = None  # It does not know the values that a flag has added.
        for one in filter(is_stale, [*self._callbacks, self._stopper] if state.trials else ()):
            Terminal().warn(
                f"{type(one).__name__} refers to an object or actor of a Ray job that has ended, "
                "so the search goes on without it."
            )
            self._callbacks = [other for other in self._callbacks if other is not one]
            self._stopper = None if one is self._stopper else self._stopper
        if state.trials and (self.searcher or self._stopper):
            self._replay()
        for trial in state.trials.values() if self._callbacks else ():
            self._track(trial)
        count = state.spec.trials
        self._call("setup", stop=self._stopper, num_samples=count, total_num_samples=count)

    def _replay(self) -> None:
        """Brings the searcher and the stopper to where the earlier runs left them."""
        past = SearchState(self._state.spec)
        for record in self._folder.journal_reader().read():
            past.apply(record)
            self._teach(past, record)
            if isinstance(record, records.Committed) and not record.repeat:
                self.stops(past.trials[record.trial])

    def _view(self, trial: Trial) -> TrialView:
        return TrialView(self._folder, self._state, self._space, trial)

    def propose(self) -> dict[str, Any] | None:
        return self.searcher.propose() if self.searcher else None

    def _teach(self, state: SearchState, record: records.Record) -> None:
        if not (searcher := self.searcher) or getattr(record, "repeat", None):
            return
        if isinstance(record, records.Steered) and (record.params or record.add):
            self.searcher = None  # It knows only the space that it was given.
        elif isinstance(record, records.Issued) and searcher.is_new(state.trials[record.trial]):
            if searcher.propose() != record.config and searcher.learns:
                Terminal().warn("Optuna no longer draws as it did. Tuneyard's sampler takes over.")
                self.searcher = None
            searcher.issue(record.trial)
        elif isinstance(record, records.Committed) and record.ending and searcher.learns:
            view = self._view(trial := state.trials[record.trial])
            last = view.results_after(max(0, trial.epoch - 1))[-1:] or [{}]
            searcher.tell(record.trial, None if record.error else last[0])

    def name(self, trial: Trial) -> records.Names:
        """Ids differ between searches, as Ray's do: users name their own runs and files by them."""
        spec, named = self._state.spec, copy.copy(trial)
        trial_id = f"{spec.id[:5]}_{trial.number:05d}"
        name, (of_trial, of_folder) = f"{spec.space}_{trial_id}", self.namers
        names = named.names = records.Names(id=trial_id, name=name, folder=trial.folder)
        if of_trial:
            names.name = str(_guarded(of_trial, self._view(named)))
        if of_folder:
            given = str(_guarded(of_folder, self._view(named)))
            wanted = re.sub(r'[/()<>:"\\|?*\0]|^\.|^$', "_", given)
            taken = OWN_NAMES | {one.folder for one in self._state.trials.values()}
            names.folder = f"{wanted}_{trial.number}" if wanted in taken else wanted
        return names

    def stops(self, trial: Trial) -> bool:
        if not self._stopper:
            return False
        view = self._view(trial)
        results = view.results_after(max(self._stopper_saw[trial.number], trial.inherited))
        self._stopper_saw[trial.number] = max(self._stopper_saw[trial.number], trial.epoch)
        if trial.returned is not None:  # Ray shows it the last result once more.
            results += view.results_after(max(0, trial.epoch - 1))[-1:]
        answers = [_guarded(self._stopper, trial.named.id, result) for result in results]
        return any(answers) or self.stops_all()

    def stops_all(self) -> bool:
        return isinstance(self._stopper, tune.Stopper) and bool(_guarded(self._stopper.stop_all))

    def see(self, record: records.Record) -> None:
        state = self._state
        self._teach(state, record)
        match record:
            case records.Issued(repeat=None) if self._callbacks:
                view = self._track(state.trials[record.trial])
                view.status = "RUNNING"
                self._call("on_trial_start", trial=view)
                if view.checkpoint:
                    self._call("on_trial_restore", trial=view)
            case records.Rewound(repeat=None) if record.trial in self._views:
                del self._views[record.trial].results[record.epoch :]
            case records.Committed(repeat=None):
                if record.error:
                    folder = self._folder.path / state.trials[record.trial].folder
                    write_error(record.error, record.raised, folder)
                if self._callbacks:
                    self._show_commit(self._views[record.trial], record)
                if record.ending:
                    self._end(state.trials[record.trial])
            case records.Exchanged():
                for fork in record.forks:
                    self._end(state.trials[fork.replaces])

    def _track(self, trial: Trial) -> TrialView:
        """The one object by which callbacks know the trial."""
        view = self._views[trial.number] = self._views.get(trial.number) or self._view(trial)
        view.trial, view.local_path = trial, str(self._staging / f"trial_{trial.number}")
        view.results, view.status = view.results_after(0), _status(trial)
        view.init_local_path()
        view.find_checkpoints()
        return view

    def _show_commit(self, view: TrialView, record: records.Committed) -> None:
        self._call("on_step_begin")
        for result in view.results_after(len(view.results)):
            self._call("on_trial_result", trial=view, result=result)
            view.results.append(result)
        if record.checkpoint in view.trial.retained:
            view.find_checkpoints()
            self._call("on_checkpoint", trial=view, checkpoint=view.checkpoint)
            self._call("on_trial_save", trial=view)
        if record.error and not record.ending:
            self._call("on_trial_recover", trial=view)
        self._call("on_step_end")

    def _end(self, trial: Trial, calls_back: bool = True) -> None:
        """Adds the callbacks' files and Ray's own logs to the trial's folder."""
        self._logged.add(trial.number)
        target, staging = self._folder.path / trial.folder, self._staging / f"trial_{trial.number}"
        with passing_folder() as passing:
            logs = Path(passing)
            if self.writes_logs:
                self._write_logs(trial, logs)
            # A callback may upload the logs from its folder, as MLflow's does, or write over them.
            lent = listing(logs).keys() - listing(staging).keys()
            try:
                if calls_back and (view := self._views.get(trial.number)):
                    view.status = _status(trial)
                    copy_into(lent, logs, staging)
                    self._call("on_trial_error" if trial.error else "on_trial_complete", trial=view)
            finally:
                _merge(staging, target)
                _merge(logs, target)
                for name in lent:
                    (staging / name).unlink(missing_ok=True)

    def _call(self, hook: str, **arguments: Any) -> None:
        if hook != "setup":
            arguments["trials"] = list(self._views.values())
        if hook not in ("setup", "on_experiment_end"):
            arguments["iteration"] = next(self._steps)
        for callback in self._callbacks:
            _guarded(getattr(callback, hook), **arguments)

    def _write_logs(self, trial: Trial, folder: Path) -> None:
        view, objects = self._view(trial), self._space.objects
        labels = {label: label for label in filter(is_masked, objects)}
        view.config = live_config(trial.config, objects | labels)
        view.local_path, results = str(folder), view.results_after(0)
        for logger in (JsonLoggerCallback(), CSVLoggerCallback()):
            logger.log_trial_start(view)
            for result in results:
                logger.log_trial_result(0, view, result)
            logger.log_trial_end(view)
        write_events(folder / EVENT_FILE, trial, prefix="ray/tune/")

    def finish(self) -> None:
        if self.searcher and self._is_first_run:
            self.searcher.hand_back_generators()
        self._call("on_experiment_end")
        kept = set(self._state.kept())
        for trial in (one for one in self._state.trials.values() if one.ending):
            folder = self._folder.path / trial.folder
            # A kill may have come just after its end.
            if trial.number not in self._logged and not (folder / "params.pkl").exists():
                self._end(trial, calls_back=False)
            if isinstance(folder, Path):
                self._link_checkpoints(trial, trial.retained if trial in kept else [], folder)

    def _link_checkpoints(self, trial: Trial, retained: list[Checkpoint], folder: Path) -> None:
        """Links them into the trial's folder, under the names that they have there in Ray."""
        for link in filter(Path.is_symlink, folder.glob("checkpoint_" + "[0-9]" * 6)):
            if link.readlink().match("checkpoints/*/last"):
                link.unlink()
        home = os.path.relpath(str(self._folder.checkpoints.folder), folder)
        view = self._view(trial)
        for saved in retained:
            link = folder / str(view.checkpoint_name(saved.epoch))
            with suppress(OSError):  # The trial may have used the name, or the disk has no links.
                link.symlink_to(f"{home}/{saved.name}/last")


def _status(trial: Trial) -> str:
    return "ERROR" if trial.error else "TERMINATED" if trial.ending else "PENDING"


def _merge(logs: Path, target: Place) -> None:
    """Copies logs into a trial's folder. They replace earlier logs, but no file of the trial's."""
    sign = b"iterations_since_restore"  # Ray's logs have this column, and users' files do not.

    def is_free(name: str) -> bool:
        file = target / name
        return name == EVENT_FILE or not file.exists() or sign in file.read_bytes()

    copy_into(filter(is_free, listing(logs)), logs, target)


def _guarded(function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    try:
        return function(*arguments, **named)
    except Exception as error:
        name = getattr(function, "__qualname__", type(function).__name__)
        raise SearchFailed(f"{name} failed: {error!r}") from error
