"""Follows a search from any machine that sees its folder, for as long as it runs."""

import time
from collections.abc import Iterator

from tuneyard.decisions.records import Key
from tuneyard.decisions.state import SearchState
from tuneyard.report.progress import Progress
from tuneyard.report.terminal import Terminal, readable
from tuneyard.service.launches import launch_of
from tuneyard.store import storage
from tuneyard.store.folder import SearchFolder
from tuneyard.store.logs import read_log
from tuneyard.store.results import trial_status

_PAUSE = 1.0
_OVERLAP = 400
"""The characters by which a log that has been cut at its start is matched with the last one."""


def _states(folder: SearchFolder) -> Iterator[SearchState]:
    """Yields the state once a second while the search runs, and once more when it has stopped."""
    state, journal, running = SearchState(folder.read_spec()), folder.journal_reader(), True
    while running:
        running = folder.is_running()
        for record in journal.read():
            state.apply(record)
        yield state
        time.sleep(_PAUSE * running)


def watch(folder: SearchFolder, terminal: Terminal) -> None:
    with Progress(terminal, 1) as progress:
        for state in _states(folder):
            trials = (*state.trials.values(), *state.repeats.values())
            at_work = (one.key for one in trials if trial_status(state, one, True) == "running")
            if state.runs:
                progress.show(state, dict.fromkeys(at_work))


def output_of(folder: SearchFolder, trial: Key | None) -> str:
    """What a trial has printed; or a search, if it was detached or the app started it."""
    if trial is not None:
        return read_log(folder.log(trial))
    launch = launch_of(folder)
    kept_at = storage.changed_at(folder.output) if folder.output.is_file() else 0
    # A supervisor copies its output to the folder. What the app has started since does not.
    if launch and launch.at > kept_at and not folder.supervision.is_held():
        return launch.output(earlier_runs=True)
    return read_log(folder.output)


def follow_log(
    folder: SearchFolder, trial: Key | None, terminal: Terminal, from_start: bool = True
) -> bool:
    """Prints new lines until the trial, or else the search, ends. Returns whether it had any."""
    shown = "" if from_start else output_of(folder, trial)
    for state in _states(folder):
        if has_ended := trial is not None and bool(state.find(trial).ending):
            time.sleep(_PAUSE)  # Its worker is closing the log.
        text = output_of(folder, trial)
        text = text if has_ended else text[: text.rfind("\n") + 1]
        is_longer = text.startswith(shown)
        if new := text[len(shown) :] if is_longer else text.rpartition(shown[-_OVERLAP:])[2]:
            terminal.say(readable(new))
        shown = text
        if has_ended:
            break
    return bool(shown)
