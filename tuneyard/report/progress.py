"""What is printed while a search runs: the live leaderboard, and the time left."""

import time
from collections.abc import Mapping
from typing import Self

from rich.console import Group
from rich.live import Live

from tuneyard.decisions.records import Key
from tuneyard.decisions.schedulers import rungs
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.steering import describe
from tuneyard.decisions.trial import Trial
from tuneyard.engine.worker import Heartbeat
from tuneyard.report import tables
from tuneyard.report.confirmation import read_confirmation
from tuneyard.report.review import shown_status, workload
from tuneyard.report.summary import drawn
from tuneyard.report.terminal import Terminal, counted, duration, number, plain
from tuneyard.spec.search_spec import SearchSpec

_QUIET = 30
"""Most seconds between two lines when the output is piped."""


def time_left(
    state: SearchState, elapsed: float, concurrency: int, reached: Mapping[Key, float]
) -> float | None:
    """The work still to come, at the pace so far, within the budget.

    `reached` has the evaluations that running trials have done, which may be ahead of the journal.
    """
    spec, (trials, planned) = state.spec, workload(state)
    unlimited = spec.time_budget is None or state.confirming
    budget = None if unlimited else max(0, (spec.time_budget or 0) - elapsed)
    paces = [_seconds_per_evaluation(trial) for trial in trials if trial.seconds]
    ended = [trial for trial in trials if trial.ending and trial.times]
    if planned is None or not paces or ((spec.patience or not spec.limited) and not ended):
        return budget
    pace = sum(paces) / len(paces)
    # Wall time counts saving too, but must not count start-up or a pause before a resume.
    spans = [min(t.times[-1] - t.started_at, 2 * t.seconds + 1) for t in ended]
    usual = sum(spans) / len(spans) if spans else spec.last_evaluation * pace

    running = []
    for trial in (trial for trial in trials if not trial.ending):
        own = _seconds_per_evaluation(trial) if trial.seconds else pace
        done = max(trial.epoch, reached.get(trial.key, 0))
        running.append(max(usual - done * own, (_likely_end(spec, trial, ended) - done) * own, 0))
    coming = max(0, planned - len(trials))
    # The last trials do not fill the machine, so no share of the work is less than the longest.
    left = max((usual * coming + sum(running)) / concurrency, *running, usual if coming else 0, 0)
    return left if budget is None else min(budget, left)


def _seconds_per_evaluation(trial: Trial) -> float:
    return trial.seconds / max(1, trial.epoch - trial.inherited)


def _likely_end(spec: SearchSpec, trial: Trial, ended: list[Trial]) -> float:
    """The evaluation at which it may next end; or later, if those that came as far ran longer."""
    chances = [spec.last_evaluation] if spec.limited else []
    if not (trial.repeat or spec.pbt):
        chances += [rung for rung in rungs(spec) if rung > trial.epoch]
    chances += [trial.best_epoch + spec.evaluations_in(spec.patience)] if spec.patience else []
    further = [other for other in ended if other.epoch > trial.epoch]
    chances += [other.epoch for other in further if other.ending == "done"]
    fared = sum(other.epoch for other in further) / max(1, len(further))
    return max(min(chances, default=0), fared)


class Progress:
    def __init__(self, terminal: Terminal, concurrency: int, live: bool = True) -> None:
        """Without `live`, it prints plain lines and leaves the screen to a debugger."""
        self._terminal, self._concurrency = terminal, concurrency
        self._redraws = live and terminal.interactive
        self.say, self.warn = terminal.say, terminal.warn
        self._live = Live(console=terminal.console, auto_refresh=False, transient=True)
        self._told: dict[Key, tuple[str | None, int]] | None = None
        self._told_at = time.monotonic()
        self._requests: set[str] = set()

    def __enter__(self) -> Self:
        if self._redraws:
            self._live.update(plain("Starting Ray...", "dim"))
            self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def show(self, state: SearchState, working: Mapping[Key, Heartbeat | None]) -> None:
        for steered in state.steering:
            if steered.at >= state.runs[-1].at and steered.request not in self._requests:
                self._requests.add(steered.request)
                self.say(describe(steered, state.spec))
        overall = self._overall(state, working)
        lines = [_activity(state, state.find(key), working[key]) for key in working]
        if self._redraws:
            shown = [plain(line, "cyan") for line in lines[:6]]
            picture = Group("", drawn(self._table(state)), "", *shown, plain(overall, "bold"))
            self._live.update(picture, refresh=True)
            return
        trials = workload(state)[0] if state.confirming else list(state.trials.values())
        if self._told is None:
            self._told = {t.key: (t.ending, t.epoch) for t in trials if t.run < len(state.runs)}
        untold = [t for t in trials if self._told.get(t.key) != (t.ending, t.epoch)]
        news = [_outcome(state, trial) for trial in untold if trial.ending]
        if news or time.monotonic() - self._told_at >= _QUIET:
            self._told = {trial.key: (trial.ending, trial.epoch) for trial in trials}
            self._told_at = time.monotonic()
            for line in news or lines:
                self.say(f"[{overall}] {line}")

    def _table(self, state: SearchState) -> tables.Table:
        if state.confirming and (confirmation := read_confirmation(state)):
            return tables.finalists(state, confirmation)
        room = max(3, min(10, self._terminal.console.height - 12))
        return tables.leaderboard(state, running=True, limit=room)

    def _overall(self, state: SearchState, working: Mapping[Key, Heartbeat | None]) -> str:
        spent = state.confirming_seconds if state.confirming else state.seconds
        elapsed = spent if state.waiting else spent + time.time() - state.last_at
        trials, planned = workload(state)
        ended = sum(trial.ending is not None for trial in trials)
        noun = "repeat" if state.confirming else "trial"
        text = f"{ended}/{planned} {noun}s" if planned else counted(ended, noun)
        text += f", {duration(elapsed)}"
        if state.waiting:
            return f"{text}, waiting for room"
        self._concurrency = max(self._concurrency, len(working))  # A cluster may have grown.
        reached = {key: _evaluations_done(beat) for key, beat in working.items() if beat}
        left = time_left(state, elapsed, self._concurrency, reached)
        return text if left is None or left < 1 else f"{text}, about {duration(left)} left"


def _evaluations_done(beat: Heartbeat) -> float:
    return beat.epoch - 1 + (beat.batch / beat.batches if beat.batches else 0)


def _activity(state: SearchState, trial: Trial, beat: Heartbeat | None) -> str:
    if trial.ending:
        return f"{trial.name}: exporting its model"
    if beat is None and not trial.epoch:
        return f"{trial.name}: starting"
    spec, coming = state.spec, max(trial.epoch + 1, beat.epoch if beat else 0)
    since = f"{spec.true_epoch(coming - 1)} to " if spec.evaluations > 1 else ""
    text = f"{trial.name}: epoch {since}{spec.true_epoch(coming)}"
    text += f" of at most {spec.stop}" if spec.limited else ""
    if beat and beat.batches and beat.epoch == coming:
        text += f", batch {beat.batch}/{beat.batches}"
    return text


def _outcome(state: SearchState, trial: Trial) -> str:
    spec, status = state.spec, shown_status(state, trial, True)
    text = f"{trial.name} {status} at epoch {spec.true_epoch(trial.epoch)}"
    if trial.replaced_by:
        text += f" by a copy of trial {state.trials[trial.replaced_by].parent}"
    if trial.can_win:
        text += f", {'best ' * (spec.rank == 'best')}{spec.metric} {number(trial.best_score)}"
    return f"{text} ({own})" if (own := spec.show_config(trial.config, spec.searched)) else text
