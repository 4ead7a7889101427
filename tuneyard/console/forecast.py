"""How much of a run is left."""

from collections.abc import Mapping

from tuneyard.engine.sampling import planned_trials
from tuneyard.spec import SearchSpec
from tuneyard.store.finalists import begun_repeats
from tuneyard.store.records import Key
from tuneyard.store.state import SearchState, Trial


def workload(state: SearchState) -> tuple[list[Trial], int]:
    """The trials, or in a confirmation the repeats, that have begun; and how many are planned."""
    if state.confirming and state.shortlist:
        return begun_repeats(state, state.shortlist), len(state.shortlist.repeats)
    return list(state.trials.values()), planned_trials(state.spec)


def time_left(
    state: SearchState, elapsed: float, concurrency: int, reached: Mapping[Key, float]
) -> float | None:
    """The work still to come, at the pace so far, within the budget.

    `reached` has the epochs that running trials have done, which may be ahead of the journal.
    """
    spec, (trials, planned) = state.spec, workload(state)
    unlimited = spec.time_budget is None or state.confirming
    budget = None if unlimited else max(0, (spec.time_budget or 0) - elapsed)
    paces = [trial.seconds / trial.epoch for trial in trials if trial.epoch]
    ended = [trial for trial in trials if trial.ending and trial.times]
    if not paces or (spec.patience and not ended):
        return budget
    pace = sum(paces) / len(paces)
    # Wall time counts saving too, but must not count start-up or a pause before a resume.
    spans = [min(t.times[-1] - t.started_at, 2 * t.seconds + 1) for t in ended]
    usual = sum(spans) / len(spans) if spans else spec.stop * pace

    running = []
    for trial in (trial for trial in trials if not trial.ending):
        own = trial.seconds / trial.epoch if trial.epoch else pace
        done = max(trial.epoch, reached.get(trial.key, 0))
        running.append(max(usual - done * own, (_likely_end(spec, trial, ended) - done) * own, 0))
    coming = max(0, planned - len(trials))
    # The last trials do not fill the machine, so no share of the work is less than the longest.
    left = max((usual * coming + sum(running)) / concurrency, *running, usual if coming else 0, 0)
    return left if budget is None else min(budget, left)


def _likely_end(spec: SearchSpec, trial: Trial, ended: list[Trial]) -> float:
    """Its next chance of ending; or later, if that is how trials that came as far have fared."""
    chances = [spec.stop]
    chances += [] if trial.repeat else [rung for rung in spec.rungs if rung > trial.epoch]
    chances += [trial.best_epoch + spec.patience] if spec.patience else []
    further = [other for other in ended if other.epoch > trial.epoch]
    chances += [other.epoch for other in further if other.ending == "done"]
    return max(min(chances), sum(other.epoch for other in further) / max(1, len(further)))
