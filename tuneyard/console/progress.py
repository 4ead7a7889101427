"""The running search: a live leaderboard in a terminal, plain lines anywhere else."""

import time
from collections.abc import Mapping
from typing import Self

from rich.console import Group
from rich.live import Live

from tuneyard.console.tables import duration, leaderboard, number, settings
from tuneyard.console.terminal import Terminal, plain
from tuneyard.engine.bulletin import Bulletin
from tuneyard.engine.sampling import planned_trials
from tuneyard.store.leaderboard import trial_status
from tuneyard.store.state import SearchState, Trial

_QUIET = 30
"""Most seconds between two lines when the output is piped."""


class Progress:
    def __init__(self, terminal: Terminal, concurrency: int) -> None:
        self._terminal, self._concurrency = terminal, concurrency
        self.say, self.warn = terminal.say, terminal.warn
        self._live = Live(console=terminal.console, auto_refresh=False, transient=True)
        self._told: dict[int, tuple[str | None, int]] | None = None
        self._told_at = time.monotonic()

    def __enter__(self) -> Self:
        if self._terminal.interactive:
            self._live.update(plain("Starting Ray...", "dim"))
            self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._live.is_started:
            self._live.stop()

    def show(self, state: SearchState, working: Mapping[int, Bulletin | None]) -> None:
        overall = self._overall(state, working)
        lines = [_activity(state, state.trials[n], working[n]) for n in sorted(working)]
        if self._terminal.interactive:
            room = max(3, min(10, self._terminal.console.height - 12))
            table = leaderboard(state, running=True, limit=room)
            shown = [plain(line, "cyan") for line in lines[:6]]
            self._live.update(Group("", table, "", *shown, plain(overall, "bold")), refresh=True)
            return
        if self._told is None:
            self._told = {
                n: (t.ending, t.epoch) for n, t in state.trials.items() if t.run < len(state.runs)
            }
        news = [
            _outcome(state, trial)
            for trial in state.trials.values()
            if trial.ending and self._told.get(trial.number) != (trial.ending, trial.epoch)
        ]
        if news or time.monotonic() - self._told_at >= _QUIET:
            self._told = {n: (t.ending, t.epoch) for n, t in state.trials.items()}
            self._told_at = time.monotonic()
            for line in news or lines:
                self.say(f"[{overall}] {line}")

    def _overall(self, state: SearchState, working: Mapping[int, Bulletin | None]) -> str:
        elapsed = state.seconds + time.time() - state.last_at
        ended = sum(trial.ending is not None for trial in state.trials.values())
        text = f"{ended}/{planned_trials(state.spec)} trials, {duration(elapsed)}"
        self._concurrency = max(self._concurrency, len(working))  # A cluster may have grown.
        left = time_left(state, elapsed, self._concurrency)
        return text if left is None or left < 1 else f"{text}, about {duration(left)} left"


def time_left(state: SearchState, elapsed: float, concurrency: int) -> float | None:
    """The trials still to come, at the pace of those that have ended, within the budget."""
    spec, trials = state.spec, state.trials.values()
    budget = None if spec.time_budget is None else max(0, spec.time_budget - elapsed)
    ended = [trial for trial in trials if trial.ending and trial.times]
    if ended:
        # Wall time counts saving too, but must not count start-up or a pause before a resume.
        spans = [min(t.times[-1] - t.started_at, 2 * t.seconds + 1) for t in ended]
        usual = sum(spans) / len(spans)
    elif paces := [trial.seconds / trial.epoch for trial in trials if trial.epoch]:
        usual = spec.stop * sum(paces) / len(paces)
        if spec.patience:
            return budget
    else:
        return budget
    work = usual * max(0, planned_trials(spec) - len(trials))
    work += sum(max(usual - trial.seconds, usual / 4) for trial in trials if not trial.ending)
    return work / concurrency if budget is None else min(budget, work / concurrency)


def _activity(state: SearchState, trial: Trial, bulletin: Bulletin | None) -> str:
    if trial.ending:
        return f"trial {trial.number}: exporting the winner"
    if bulletin is None and not trial.epoch:
        return f"trial {trial.number}: starting"
    epoch = max(trial.epoch + 1, bulletin.epoch if bulletin else 0)
    text = f"trial {trial.number}: epoch {epoch} of at most {state.spec.stop}"
    if bulletin and bulletin.batches and bulletin.epoch == epoch:
        text += f", batch {bulletin.batch}/{bulletin.batches}"
    return text


def _outcome(state: SearchState, trial: Trial) -> str:
    spec = state.spec
    text = f"trial {trial.number} {trial_status(state, trial, True)} at epoch {trial.epoch}"
    if trial.can_win:
        text += f", best {spec.metric} {number(trial.best_score)}"
    return f"{text} ({settings(trial.config, spec.searched)})" if spec.searched else text
