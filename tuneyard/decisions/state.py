"""The state of a search, rebuilt from its journal."""

import math
from collections.abc import Iterable
from typing import Any, Literal

from tuneyard.core.domains import Choice, hull
from tuneyard.core.evaluation import Ensemble
from tuneyard.decisions import records
from tuneyard.decisions.objective import UNSCORED, Objective, Standing, no_worse
from tuneyard.decisions.records import Key
from tuneyard.decisions.trial import Trial
from tuneyard.errors import InputError, did_you_mean
from tuneyard.spec.request import spelt
from tuneyard.spec.search_spec import SearchSpec

_CHOOSING, _MOST_KEPT_BACK = 0.05, 0.5
"""Shares of a time budget: to choose and write an ensemble, and the most for all of the export."""
_LATEST_START = 0.15
"""The largest share of the budget that a new trial needs, since compiling cannot be cut short."""
FRONT_KEPT = 20
"""The most trials of the Pareto front that keep their checkpoints."""


class SearchState:
    """A pure function of the spec and the records applied so far."""

    def __init__(self, spec: SearchSpec, journal: Iterable[records.Record] = ()) -> None:
        self.spec = spec
        """It is replaced whenever the search is steered."""
        self.objective = Objective(spec)
        self.trials: dict[int, Trial] = {}
        self.repeats: dict[Key, Trial] = {}
        """Held apart from the trials, so that no leaderboard, rung or sampler sees them."""
        self.runs: list[records.Started] = []
        self.shortlist: records.Shortlist | None = None
        """The finalists of the latest confirmation, finished or not."""
        self.concluded: records.Confirmed | None = None
        """The result of that confirmation, once it has one."""
        self.confirmed: records.Confirmed | None = None
        """The latest result, which names the winner while a larger confirmation is under way."""
        self.exported: records.Exported | None = None
        self.ended: records.Ended | None = None
        self._front_kept: list[int] = []
        """The trials of the Pareto front that keep their checkpoints."""
        self.exchanged: float = 0
        """The time of the latest round of PBT that all trials joined."""
        self.forks = 0
        """How many of the trials are copies that PBT has made."""
        self._returns_differ = False
        """Whether a trial has returned a score that is not one of those that it reported."""
        self.requests: dict[str, records.Steered] = {}
        """Those that have been answered, by name."""
        self.to_add: list[dict[str, Any]] = []
        """The settings that users have given for the next new trials."""
        self.stopped = False
        """Whether a user has stopped the latest run."""
        self.steered_since_run = False
        """Whether a request has left work for the next run."""
        self.waiting = False
        """Whether the latest run has no worker, for want of room."""
        self.waiting_trials: set[Key] = set()
        self.seconds = 0.0
        """Running time, summed over the runs that searched. Waiting for room does not count."""
        self.confirming_seconds = 0.0
        self.last_at = 0.0
        for record in journal:
            self.apply(record)

    def apply(self, record: records.Record) -> None:
        if not getattr(record, "idle", False):
            self._count_time(record)
        match record:
            case records.Started():
                self.runs.append(record)
                self.ended, self.waiting_trials = None, set()
                self.stopped = self.waiting = self.steered_since_run = False
                if record.shortlist and (record.shortlist != self.shortlist or record.reopened):
                    self.shortlist, self.concluded = record.shortlist, None
                for reopened in record.reopened:
                    self._reopen(self.find(reopened), record.at)
                for retried in record.retried or ():
                    self._retry(self.find(retried))
            case records.Issued():
                new = Trial(record.trial, record.config, record.seed, record.at, record.repeat)
                trial = self._home(record.key).setdefault(record.key, new)
                if trial is new and self.to_add and not trial.repeat:
                    trial.added, self.to_add = True, self.to_add[1:]
                self.waiting_trials.discard(record.key)
                trial.run, trial.names = len(self.runs), record.names or trial.names
                trial.attributes |= record.attributes or {}
            case records.Committed():
                self._commit(self.find(record.key), record)
            case records.Exchanged():
                if record.trial is None:
                    self.exchanged = record.epoch
                else:
                    self.trials[record.trial].exchanged = record.epoch
                for fork in record.forks:
                    self._fork(fork, record.at)
            case records.Rewound():
                self._rewind(self.find(record.key), record.epoch)
            case records.Confirmed():
                self.concluded = self.confirmed = record
                if self.exported and self.exported.key != record.key:
                    self.exported = None  # best/ may be replaced before that is recorded.
            case records.Exported():
                self.exported = record
            case records.Steered():
                self.requests[record.request] = record
                if not record.refused:
                    self._steer(record)
            case records.Waiting():
                self.waiting, self.waiting_trials = record.search, set(record.trials)
            case records.Ended():
                self.ended = record

    def _count_time(self, record: records.Record) -> None:
        passed = 0.0 if self.waiting else max(0.0, record.at - self.last_at)
        if isinstance(record, records.Started):
            self.seconds += record.spent or 0
        elif self.confirming:
            self.confirming_seconds += passed
        else:
            self.seconds += passed
        self.last_at = record.at

    def _steer(self, record: records.Steered) -> None:
        if record.stop == "search":
            self.stopped = True
        elif record.stop is not None:
            self.trials[record.stop].stopped = True
        else:
            self.to_add += [record.add] if record.add else []
            self.steered_since_run |= bool(record.idle) and record.changes_work
            if record.request not in self.spec.steered:
                self.spec = _steered(self.spec, record)

    @property
    def steering(self) -> list[records.Steered]:
        """The requests that have taken effect, in order."""
        return [record for record in self.requests.values() if not record.refused]

    def _home(self, key: Key) -> dict[Any, Trial]:
        return self.trials if isinstance(key, int) else self.repeats

    def find(self, key: Key) -> Trial:
        return self._home(key)[key]

    def named(self, key: str) -> Trial:
        """The trial or the repeat that a user has named with `--trial`."""
        known = {str(one.key): one for one in (*self.trials.values(), *self.repeats.values())}
        if key not in known:
            raise InputError(f'There is no trial "{key}". {did_you_mean("", known)}', "trial")
        return known[key]

    def obstacle_to_export(self, trial: Trial) -> str | None:
        """Why the trial has no model, as the rest of a sentence about it."""
        if not trial.can_win:
            return f"has {trial.ending}" if trial.disqualified else "has no score"
        return None if self.spec.code.family or trial.checkpoints else "left no checkpoint"

    def _reopen(self, trial: Trial, at: float) -> None:
        if trial.repeat and trial.ending == "stop":
            self.confirmed = None  # It compared the settings at the old limit.
        if trial.ending == "failed" or trial.repeat:
            # A repeat keeps no last state.
            fresh = Trial(trial.number, trial.config, trial.seed, at, trial.repeat, trial.names)
            fresh.attributes, fresh.parent = trial.attributes, trial.parent
            fresh.attempt, fresh.restarts = trial.attempt + 1, trial.restarts + (not trial.repeat)
            fresh.raised_after = [0] * len(trial.raised_after)
            if not trial.repeat:
                fresh.abandoned = [*trial.abandoned, *trial.retained, *trial.checkpoints]
                # As in Ray, the numbers of its checkpoints go on from those of the failed try.
                fresh.retained_epochs = [0] * len(trial.retained_epochs)
            self._home(trial.key)[trial.key] = fresh
        else:
            trial.ending, trial.earlier_ending, trial.extended = None, None, True

    def _retry(self, failed: Trial) -> None:
        failed.ending, failed.error, failed.failures = None, None, 0
        failed.attempt += 1
        self._rewind(failed, failed.checkpoints[-1].epoch)

    def _commit(self, trial: Trial, record: records.Committed) -> None:
        trial.add(self.objective, record)
        trial.times += [record.at] * len(record.rows)
        trial.ending, trial.error = record.ending, record.ending and record.error
        trial.failures += bool(record.error)
        if record.checkpoint:
            trial.checkpoints = [*trial.checkpoints[-1:], record.checkpoint]
        last = trial.checkpoints[-1] if trial.checkpoints else None
        # A save that the user did not ask for must not show in the results, so it goes on exactly.
        if record.raised is not None and not (last and last.retained is False):
            trial.raised_after.append(last.epoch if last else 0)
        if (retention := self.spec.policy.retention) and (saved := record.checkpoint):
            at_end = retention.at_end and record.ending not in (None, "failed")
            if saved.retained or (at_end and saved.retained is not None):
                trial.retain(saved, retention)
        if record.ending:
            self._end(trial)

    def _end(self, trial: Trial) -> None:
        trial.count_returned(self.objective)
        if not self.spec.policy.ranks_all:
            trial.disqualified = trial.ending in ("diverged", "failed")
            self._returns_differ |= trial.returns_another_measure(self.objective)
        if trial.ending == "failed":
            trial.checkpoints = trial.checkpoints[-1:]
        else:
            own = [saved for saved in trial.checkpoints if saved.epoch > trial.inherited]
            trial.checkpoints = own[-1:] if trial.can_win else []
        if self.spec.further_objectives and not trial.repeat:
            rivals = map(self.find, {*self._front_kept, trial.number})
            self._front_kept = [one.number for one in self._thinned(self.front(rivals))]

    def _thinned(self, front: list[Trial]) -> list[Trial]:
        """The front, less its most crowded trial if it has too many. The two ends stay."""
        if len(front) > FRONT_KEPT:
            costs = [self.objective.costs(trial.best_metrics) for trial in front]
            spans = [max(column) - min(column) or 1 for column in zip(*costs, strict=True)]
            gaps = [
                sum(abs(a - b) / span for a, b, span in zip(before, after, spans, strict=True))
                for before, after in zip(costs, costs[2:], strict=False)
            ]
            del front[1 + gaps.index(min(gaps))]
        return front

    def _fork(self, fork: records.Fork, at: float) -> None:
        parent, replaced = self.trials[fork.parent], self.trials[fork.replaces]
        child = self.trials[fork.trial] = Trial(fork.trial, fork.config, fork.seed, at)
        child.parent, child.checkpoints = parent.number, parent.checkpoints[-1:]
        child.inherited = epoch = child.checkpoints[0].epoch
        child.history, child.times = parent.history[:epoch], parent.times[:epoch]
        child.reports = {at: report for at, report in parent.reports.items() if at <= epoch}
        child.exchanged = parent.exchanged
        self.forks += 1
        replaced.ending, replaced.replaced_by = "pruned", child.number
        self._end(replaced)

    def time(self, trial: Trial) -> float:
        """How far the trial has come, on the scheduler's clock."""
        return next(filter(None, map(self.spec.time_of, reversed(trial.history))), 0)

    def ancestry(self, trial: Trial) -> list[Trial]:
        """The trials whose training led up to this one, from the first to itself."""
        inherits = trial.parent is not None and trial.inherited
        return [*(self.ancestry(self.find(trial.parent or 0)) if inherits else []), trial]

    def _rewind(self, trial: Trial, epoch: int) -> None:
        trial.rewound_from = max(trial.rewound_from, trial.epoch)
        trial.earlier_ending, trial.ending = trial.ending or trial.earlier_ending, None
        del trial.history[epoch:], trial.times[epoch:]
        trial.checkpoints = [saved for saved in trial.checkpoints if saved.epoch <= epoch]
        trial.reports = {at: report for at, report in trial.reports.items() if at <= epoch}
        trial.retained = [saved for saved in trial.retained if saved.epoch <= epoch]
        trial.retained_epochs = [at for at in trial.retained_epochs if at <= epoch]
        trial.inherited, trial.disqualified = min(trial.inherited, epoch), False
        trial.rescore(self.objective)
        if self.exported and self.exported.key == trial.key:
            self.exported = None

    def standing(self, trial: Trial) -> Standing:
        if trial.best_score is None:
            return UNSCORED
        return trial.excess, self.objective.cost(trial.best_score)

    def ranked(self, trials: Iterable[Trial] | None = None) -> list[Trial]:
        """The trials that can win, best first.

        Where trials return another measure than they report, such as the mean of their folds, those
        that have returned none come last. A tie goes by any further objectives, and then to the
        earlier.
        """
        among = self.trials.values() if trials is None else trials
        several = self.spec.further_objectives
        return sorted(
            (trial for trial in among if trial.can_win),
            key=lambda one: (
                self._returns_differ and self.spec.metric not in (one.returned or ()),
                self.standing(one),
                self.objective.costs(one.best_metrics) if several else (),
                one.number,
                one.repeat or 0,
            ),
        )

    def front(self, trials: Iterable[Trial] | None = None) -> list[Trial]:
        """The Pareto front of the trials that are within the limits, best first."""
        inside = (trial for trial in self.ranked(trials) if not trial.excess)
        scored = [(self.objective.costs(trial.best_metrics), trial) for trial in inside]
        front: dict[tuple[float, ...], Trial] = {}
        for costs, trial in sorted(scored, key=lambda pair: pair[0]):
            if not any(no_worse(other, costs) for other in front):
                front[costs] = trial
        return list(front.values())

    @property
    def goal_met(self) -> Literal["target_score", "plateau"] | None:
        """The flag by which the search needs no more trials."""
        spec = self.spec
        if spec.target_score is None and not spec.plateau:
            return None
        if not (leaders := self.front() or self.ranked()[:1]):
            return None
        if self.objective.meets_target(self.standing(leaders[0])):
            return "target_score"
        latest = max(trial.number for trial in leaders)
        later = [one for one in self.trials.values() if one.number > latest]
        tried = sum(trial.ending not in (None, "failed") for trial in later)
        return "plateau" if 0 < spec.plateau <= tried else None

    def last_cost(self, trial: Trial) -> float:
        scored = (row for row in reversed(trial.history) if self.spec.metric in row)
        score = self.objective.score(next(scored, {}))
        return math.inf if score is None else self.objective.cost(score)

    @property
    def confirming(self) -> bool:
        """Whether the latest run is a confirmation."""
        return bool(self.runs and self.runs[-1].shortlist)

    def cut_short(self, repeat: Trial) -> bool:
        """Whether it ended at a limit that has since been raised."""
        return repeat.ending == "stop" and repeat.epoch < self.spec.last_evaluation

    @property
    def winner(self) -> Trial | None:
        """What `best/` is to hold. After a confirmation, it may be a repeat of trial `number`.

        A confirmation's choice stands until a setting that it never saw tops the leaderboard, or
        the limit of its repeats is raised.
        """
        first = next(iter(self.ranked()), None)
        if not (first and self.confirmed):
            return first
        chosen, listed = self.find(self.confirmed.key), self.confirmed.shortlist
        short = any(self.cut_short(self.repeats[key]) for key in listed.repeats)
        return chosen if chosen.can_win and first.number in listed.trials and not short else first

    @property
    def export(self) -> records.Exported | None:
        """The record of `best/`, unless a better trial or epoch has come since."""
        winner, exported = self.winner, self.exported
        if not (winner and exported):
            return None
        same_winner = (exported.key, exported.epoch) == (winner.key, winner.best_epoch)
        candidates = [(one.number, one.best_epoch) for one in self.ensemble_candidates]
        return exported if same_winner and (exported.rivals or []) == candidates else None

    @property
    def ensemble(self) -> Ensemble | None:
        return export.ensemble if (export := self.export) else None

    @property
    def ensemble_candidates(self) -> list[Trial]:
        """The trials that may join the winner in an ensemble."""
        pool, winner = self._ensemble_pool(self.trials.values()), self.winner
        return [trial for trial in pool if winner and trial.number != winner.number]

    def _ensemble_pool(self, trials: Iterable[Trial]) -> list[Trial]:
        """The best trials; and those of the portfolio, since they differ from each other most."""
        if self.spec.ensemble == 1:
            return []
        saved = (one for one in trials if one.ending and one.checkpoints and not one.repeat)
        ended = self.ranked(saved)
        size, listed = 2 * self.spec.ensemble, len(self.spec.portfolio)
        return ended[:size] + [trial for trial in ended[size:] if trial.number < listed]

    @property
    def closing_seconds(self) -> float:
        """The part of the time budget that is kept back for an ensemble and for a refit."""
        spec = self.spec
        trains_more = spec.ensemble > 1 or spec.refit or spec.refits_on_test_rows
        if not (spec.time_budget and trains_more):
            return 0
        # In units of the members' training time. A row is predicted in a quarter of the time that
        # it is learnt in, and a refit takes a little longer than one fold took.
        work = (spec.rows.get("test_rows") or 0) / (spec.rows.get("train_rows") or 1) / 4
        refits: float = spec.refit + 2 * spec.refits_on_test_rows
        refits += bool(spec.found_split.entity) / spec.ensemble
        work += refits * 1.25 / (spec.data.get("cv") or 1)
        # The slowest candidates may well be the members.
        pool = {*self.ranked()[: spec.ensemble], *self._ensemble_pool(self.trials.values())}
        times = sorted(one.seconds * one.best_epoch / one.epoch for one in pool)
        trained = sum(times[-spec.ensemble :])
        # The baselines are fitted meanwhile, in about the time of a trial's first 20 epochs.
        first = self.trials.get(0)
        needed = max(work * trained, first.seconds * 20 / max(first.epoch, 20) if first else 0)
        return min(_CHOOSING * spec.time_budget + needed, _MOST_KEPT_BACK * spec.time_budget)

    @property
    def trial_seconds(self) -> float:
        """The training time that must be left for a trial to start, if time is kept back."""
        if not self.closing_seconds:
            return 0
        longest = max((trial.seconds for trial in self.trials.values()), default=0)
        return min(longest, _LATEST_START * (self.spec.time_budget or 0))

    @property
    def has_time(self) -> bool:
        budget = self.spec.time_budget
        return budget is None or self.seconds + self.closing_seconds + self.trial_seconds < budget

    def kept(self, trials: Iterable[Trial] | None = None) -> list[Trial]:
        """The trials whose checkpoints stay on disk.

        They are the unfinished and the failed, the `keep` best trials, the Pareto front, those that
        may join an ensemble, PBT's population, each setting's best repeat, and whatever a
        confirmation chose.
        """
        among = [*self.trials.values(), *self.repeats.values()] if trials is None else list(trials)
        ended = self.ranked(trial for trial in among if trial.ending)
        kept = [trial for trial in among if trial.ending in (None, "failed") or trial.abandoned]
        unscored = [trial for trial in among if trial.retained and not trial.can_win]
        kept += [trial for trial in ended + unscored if not trial.repeat][: self.spec.keep]
        kept += self._ensemble_pool(ended) + [self.trials[number] for number in self._front_kept]
        if self.spec.pbt:  # The whole population goes on when a limit is raised.
            kept += [trial for trial in ended if trial.ending in ("stop", "time_budget")]
        if self.spec.policy.retention:  # Its user may go by the last epoch, whatever the rank.
            kept += sorted(ended, key=lambda trial: (self.last_cost(trial), trial.number))[:1]
        kept += {trial.number: trial for trial in reversed(ended) if trial.repeat}.values()
        kept += [self.find(self.confirmed.key)] if self.confirmed else []
        return list({trial.key: trial for trial in kept}.values())


def _steered(spec: SearchSpec, record: records.Steered) -> SearchSpec:
    """What was steered counts as typed, so that the space file does not undo it at a resume."""
    widest, added = spec.widest.params, record.add or {}
    former = {name: widest[name] for name in record.params}
    former |= {name: hull(widest[name], Choice(values=[added[name]])) for name in added}
    limits = record.limits
    if added and spec.trials:
        limits.setdefault("trials", spec.trials + 1)  # It takes no other trial's place.
    typed = (record.spellings or {}).items()
    return spec.changed(
        **limits,
        params=spec.params | record.params,
        spellings=spec.spellings | {n: one | spec.spellings.get(n, {}) for n, one in typed},
        former=spec.former | former,
        steered=[*spec.steered, record.request],
        typed=list(dict.fromkeys([*spec.typed, *spelt(limits, spec.params), *record.params])),
    )
