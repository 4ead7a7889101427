"""What is printed until a search ends: the plan, then the live leaderboard and the time left."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.table import Table

from tuneyard.core.domains import show_condition
from tuneyard.decisions.records import Key
from tuneyard.decisions.samplers import sampler_of
from tuneyard.decisions.schedulers import rungs, scheduler_of
from tuneyard.decisions.selection import begun_repeats
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.engine.plan import Plan
from tuneyard.engine.resources import TrialResources
from tuneyard.engine.worker import Heartbeat
from tuneyard.report.review import population, read_confirmation, shown_status, trial_limit
from tuneyard.report.summary import epoch_limit, finalists_table, leaderboard, outline
from tuneyard.report.terminal import (
    Terminal,
    counted,
    duration,
    number,
    plain,
)
from tuneyard.report.verdict import ranking
from tuneyard.spec.search_spec import NO_LIMIT, Code, SearchSpec


def print_plan(terminal: Terminal, plan: Plan, resources: TrialResources, scratch: Path) -> None:
    spec, folder, prepared, listed = plan.spec, plan.folder, plan.prepared, plan.shortlist
    doing = "Confirming" if listed else "Resuming" if folder.exists() else "Search"
    terminal.say(f"{doing} {spec.space} in {folder}", "bold")
    if prepared and not listed:
        terminal.say("Data", "bold")
        for line in prepared.summary:
            terminal.say(f"  {line}")
    terminal.say("Plan", "bold")
    for line in outline(folder.read_state(), listed) if listed else _search_outline(spec):
        terminal.say(f"  {line}")
    size = f"{spec.cpu:g} CPU and {resources.gpus:g} GPU"
    spread = f"{resources.nodes} nodes with {size} each" if resources.nodes > 1 else size
    where = " in this process" if plan.command.debug else ""
    only = ", or no GPU if its model uses none" if resources.some_on_cpu else ""
    terminal.say(f"  {resources.concurrency} at a time{where}, each on {spread}{only}")
    family = spec.code.family
    if spec.chosen_backend and family and "backend" not in family.unused_flags(spec.params):
        terminal.say(f"  Backend: {spec.backend}")
    terminal.say(f"  MLflow: {spec.mlflow}")
    warnings = [*spec.warnings, *plan.warnings]
    if plan.family and (resources.gpus > 1 or resources.nodes > 1):
        warnings += filter(None, [plan.family.too_small(scratch / "data", spec.params)])
    for warning in warnings:
        terminal.warn(warning)
    for notice in resources.notices:
        terminal.alert(notice)


def _search_outline(spec: SearchSpec) -> list[str]:
    state = SearchState(spec)
    budget = f", within {duration(spec.time_budget)}" if spec.time_budget else ""
    count = counted(planned, "trial") if (planned := trial_limit(spec)) else "Any number of trials"
    trials = f"{count} {sampler_of(state).description}"
    limits = [
        epoch_limit(spec),
        f"patience {spec.patience}" if spec.patience else "",
        scheduler_of(state).description,
    ]
    return [
        f"{trials}{budget}, ranked by {ranking(spec)}",
        "; ".join(filter(None, limits)),
        *(f"{n}: {spec.show_domain(n)}{show_condition(spec.only_if.get(n))}" for n in spec.in_use),
        *_closing(spec),
        *filter(None, [_retention(spec), _cost_of_a_kill(spec.code)]),
    ]


def _closing(spec: SearchSpec) -> list[str]:
    listed = len(spec.portfolio)
    learnt, target = sum(len(lesson.configs) for lesson in spec.lessons), spec.target_score
    lines = {
        f"The sampler learns from {counted(learnt, 'trial')} of earlier searches": learnt > 0,
        f"It ends once {spec.metric} reaches {target or 0:g}": target is not None,
        f"It ends after {counted(spec.plateau, 'trial')} in a row with no gain": spec.plateau > 0,
        f"The first {listed} have known good settings, and are not pruned": listed > 1,
        f"Up to {spec.ensemble} are blended, if that beats the best one": spec.ensemble > 1,
        f'The winner is registered in MLflow as "{spec.register_as}"': bool(spec.register_as),
        "What is exported is trained again, on the validation rows too": spec.refit,
        "After its test, the export is trained on all the rows": spec.refits_on_test_rows,
    }
    return [line for line, holds in lines.items() if holds]


def _retention(spec: SearchSpec) -> str:
    if not (retention := spec.policy.retention):
        return ""
    which = "all checkpoints"
    if retention.count:
        order = (
            f"the latest and the best by {retention.metric}" if retention.metric else "the latest"
        )
        which = (
            f"{counted(retention.count + bool(retention.metric), 'checkpoint')} at most: {order}"
        )
    if spec.keep < NO_LIMIT:
        return f"The best {counted(spec.keep, 'trial')} will keep {which}. The others keep none."
    return f"As in Ray, each trial keeps {which}. With keep=3, only the 3 best would keep any."


def _cost_of_a_kill(code: Code) -> str:
    if code.kind == "function":
        return (
            "After a kill, a running trial goes on from the last checkpoint that it reported. If "
            "it reports none, it starts again."
        )
    if code.script and "checkpoint" not in code.script.placeholders:
        return "After a kill, the running trials start again, as the command has no {checkpoint}."
    return ""


def workload(state: SearchState) -> tuple[list[Trial], int | None]:
    """The trials, or in a confirmation the repeats, that have begun; and how many are planned."""
    if state.confirming and state.shortlist:
        return begun_repeats(state, state.shortlist), len(state.shortlist.repeats)
    return population(state), trial_limit(state.spec)


def time_left(
    state: SearchState, elapsed: float, concurrency: int, reached: Mapping[Key, float]
) -> float | None:
    """The work still to come, at the pace so far, within the budget.

    `reached` has the epochs that running trials have done, which may be ahead of the journal.
    """
    spec, (trials, planned) = state.spec, workload(state)
    unlimited = spec.time_budget is None or state.confirming
    budget = None if unlimited else max(0, (spec.time_budget or 0) - elapsed)
    paces = [_pace(trial) for trial in trials if trial.seconds]
    ended = [trial for trial in trials if trial.ending and trial.times]
    if planned is None or not paces or ((spec.patience or not spec.limited) and not ended):
        return budget
    pace = sum(paces) / len(paces)
    # Wall time counts saving too, but must not count start-up or a pause before a resume.
    spans = [min(t.times[-1] - t.started_at, 2 * t.seconds + 1) for t in ended]
    usual = sum(spans) / len(spans) if spans else spec.stop * pace

    running = []
    for trial in (trial for trial in trials if not trial.ending):
        own = _pace(trial) if trial.seconds else pace
        done = max(trial.epoch, reached.get(trial.key, 0))
        running.append(max(usual - done * own, (_likely_end(spec, trial, ended) - done) * own, 0))
    coming = max(0, planned - len(trials))
    # The last trials do not fill the machine, so no share of the work is less than the longest.
    left = max((usual * coming + sum(running)) / concurrency, *running, usual if coming else 0, 0)
    return left if budget is None else min(budget, left)


def _pace(trial: Trial) -> float:
    return trial.seconds / max(1, trial.epoch - trial.inherited)


def _likely_end(spec: SearchSpec, trial: Trial, ended: list[Trial]) -> float:
    """Its next chance of ending; or later, if that is how trials that came as far have fared."""
    chances = [spec.stop] if spec.limited else []
    if not (trial.repeat or spec.pbt):
        chances += [rung for rung in rungs(spec) if rung > trial.epoch]
    chances += [trial.best_epoch + spec.patience] if spec.patience else []
    further = [other for other in ended if other.epoch > trial.epoch]
    chances += [other.epoch for other in further if other.ending == "done"]
    fared = sum(other.epoch for other in further) / max(1, len(further))
    return max(min(chances, default=0), fared)


_QUIET = 30
"""Most seconds between two lines when the output is piped."""


class Progress:
    def __init__(self, terminal: Terminal, concurrency: int, live: bool = True) -> None:
        """Without `live`, it prints plain lines and leaves the screen to a debugger."""
        self._terminal, self._concurrency = terminal, concurrency
        self._redraws = live and terminal.interactive
        self.say, self.warn = terminal.say, terminal.warn
        self._live = Live(console=terminal.console, auto_refresh=False, transient=True)
        self._told: dict[Key, tuple[str | None, int]] | None = None
        self._told_at = time.monotonic()

    def __enter__(self) -> Self:
        if self._redraws:
            self._live.update(plain("Starting Ray...", "dim"))
            self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._live.is_started:
            self._live.stop()

    def show(self, state: SearchState, working: Mapping[Key, Heartbeat | None]) -> None:
        overall = self._overall(state, working)
        lines = [_activity(state, state.find(key), working[key]) for key in working]
        if self._redraws:
            shown = [plain(line, "cyan") for line in lines[:6]]
            picture = Group("", self._table(state), "", *shown, plain(overall, "bold"))
            self._live.update(picture, refresh=True)
            return
        trials = workload(state)[0] if state.confirming else list(state.trials.values())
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

    def _overall(self, state: SearchState, working: Mapping[Key, Heartbeat | None]) -> str:
        spent = state.confirming_seconds if state.confirming else state.seconds
        elapsed = spent + time.time() - state.last_at
        trials, planned = workload(state)
        ended = sum(trial.ending is not None for trial in trials)
        noun = "repeat" if state.confirming else "trial"
        text = f"{ended}/{planned} {noun}s" if planned else counted(ended, noun)
        text += f", {duration(elapsed)}"
        self._concurrency = max(self._concurrency, len(working))  # A cluster may have grown.
        reached = {key: _epochs_done(beat) for key, beat in working.items() if beat}
        left = time_left(state, elapsed, self._concurrency, reached)
        return text if left is None or left < 1 else f"{text}, about {duration(left)} left"


def _epochs_done(beat: Heartbeat) -> float:
    return beat.epoch - 1 + (beat.batch / beat.batches if beat.batches else 0)


def _activity(state: SearchState, trial: Trial, beat: Heartbeat | None) -> str:
    if trial.ending:
        return f"{trial.name}: exporting the winner"
    if beat is None and not trial.epoch:
        return f"{trial.name}: starting"
    epoch = max(trial.epoch + 1, beat.epoch if beat else 0)
    text = f"{trial.name}: epoch {epoch}"
    text += f" of at most {state.spec.stop}" if state.spec.limited else ""
    if beat and beat.batches and beat.epoch == epoch:
        text += f", batch {beat.batch}/{beat.batches}"
    return text


def _outcome(state: SearchState, trial: Trial) -> str:
    spec = state.spec
    text = f"{trial.name} {shown_status(state, trial, True)} at epoch {trial.epoch}"
    if trial.replaced_by:
        text += f" by a copy of trial {state.trials[trial.replaced_by].parent}"
    if trial.can_win:
        text += f", {'best ' * (spec.rank == 'best')}{spec.metric} {number(trial.best_score)}"
    return f"{text} ({own})" if (own := spec.show_config(trial.config, spec.searched)) else text
