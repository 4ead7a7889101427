"""The running search: a live leaderboard in a terminal, plain lines anywhere else."""

import time
from collections.abc import Mapping
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.table import Table

from tuneyard.analysis.confirmation import read_confirmation
from tuneyard.console.confirming import finalists_table
from tuneyard.console.forecast import time_left, workload
from tuneyard.console.tables import duration, leaderboard, number, settings
from tuneyard.console.terminal import Terminal, plain
from tuneyard.engine.bulletin import Bulletin
from tuneyard.store.leaderboard import trial_status
from tuneyard.store.records import Key
from tuneyard.store.state import SearchState, Trial

_QUIET = 30
"""Most seconds between two lines when the output is piped."""


class Progress:
    def __init__(self, terminal: Terminal, concurrency: int) -> None:
        self._terminal, self._concurrency = terminal, concurrency
        self.say, self.warn = terminal.say, terminal.warn
        self._live = Live(console=terminal.console, auto_refresh=False, transient=True)
        self._told: dict[Key, tuple[str | None, int]] | None = None
        self._told_at = time.monotonic()

    def __enter__(self) -> Self:
        if self._terminal.interactive:
            self._live.update(plain("Starting Ray...", "dim"))
            self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._live.is_started:
            self._live.stop()

    def show(self, state: SearchState, working: Mapping[Key, Bulletin | None]) -> None:
        overall = self._overall(state, working)
        lines = [_activity(state, state.find(key), working[key]) for key in working]
        if self._terminal.interactive:
            shown = [plain(line, "cyan") for line in lines[:6]]
            picture = Group("", self._table(state), "", *shown, plain(overall, "bold"))
            self._live.update(picture, refresh=True)
            return
        trials, _ = workload(state)
        if self._told is None:
            self._told = {t.key: (t.ending, t.epoch) for t in trials if t.run < len(state.runs)}
        news = [
            _outcome(state, trial)
            for trial in trials
            if trial.ending and self._told.get(trial.key) != (trial.ending, trial.epoch)
        ]
        if news or time.monotonic() - self._told_at >= _QUIET:
            self._told = {trial.key: (trial.ending, trial.epoch) for trial in trials}
            self._told_at = time.monotonic()
            for line in news or lines:
                self.say(f"[{overall}] {line}")

    def _table(self, state: SearchState) -> Table:
        if state.confirming and (confirmation := read_confirmation(state)):
            return finalists_table(state, confirmation)
        room = max(3, min(10, self._terminal.console.height - 12))
        return leaderboard(state, running=True, limit=room)

    def _overall(self, state: SearchState, working: Mapping[Key, Bulletin | None]) -> str:
        spent = state.confirming_seconds if state.confirming else state.seconds
        elapsed = spent + time.time() - state.last_at
        trials, planned = workload(state)
        ended = sum(trial.ending is not None for trial in trials)
        noun = "repeats" if state.confirming else "trials"
        text = f"{ended}/{planned} {noun}, {duration(elapsed)}"
        self._concurrency = max(self._concurrency, len(working))  # A cluster may have grown.
        reached = {key: _epochs_done(bulletin) for key, bulletin in working.items() if bulletin}
        left = time_left(state, elapsed, self._concurrency, reached)
        return text if left is None or left < 1 else f"{text}, about {duration(left)} left"


def _epochs_done(bulletin: Bulletin) -> float:
    return bulletin.epoch - 1 + (bulletin.batch / bulletin.batches if bulletin.batches else 0)


def _activity(state: SearchState, trial: Trial, bulletin: Bulletin | None) -> str:
    if trial.ending:
        return f"{trial.name}: exporting the winner"
    if bulletin is None and not trial.epoch:
        return f"{trial.name}: starting"
    epoch = max(trial.epoch + 1, bulletin.epoch if bulletin else 0)
    text = f"{trial.name}: epoch {epoch} of at most {state.spec.stop}"
    if bulletin and bulletin.batches and bulletin.epoch == epoch:
        text += f", batch {bulletin.batch}/{bulletin.batches}"
    return text


def _outcome(state: SearchState, trial: Trial) -> str:
    spec = state.spec
    text = f"{trial.name} {trial_status(state, trial, True)} at epoch {trial.epoch}"
    if trial.can_win:
        text += f", best {spec.metric} {number(trial.best_score)}"
    return f"{text} ({settings(trial.config, spec.searched)})" if spec.searched else text
