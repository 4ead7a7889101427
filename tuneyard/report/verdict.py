"""A search's outcome in words: the verdict and the key figures."""

from collections import Counter
from dataclasses import dataclass

from tuneyard.core.domains import show_condition
from tuneyard.core.evaluation import LEVEL
from tuneyard.decisions.selection import default_trial
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.report import evidence, goals, written
from tuneyard.report.review import Review, lineage, shown_status
from tuneyard.report.terminal import counted, duration, number, trials_named
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.store.results import exported_score


@dataclass(frozen=True)
class Verdict:
    sentence: str
    remarks: list[str]
    """Sentences that qualify it."""


@dataclass(frozen=True)
class Fact:
    name: str
    value: str
    detail: str = ""


def verdict(review: Review) -> Verdict:
    state, confirmation = review.state, review.confirmation
    if (winner := state.winner) is None:
        return Verdict(_no_winner(review), [])
    said = confirmation.verdict() if confirmation else []
    standing = evidence.baseline_standing(state)
    caveats = [
        *outside_limits(state),
        *goals.met(state),
        *exported_model(state),
        *evidence.baselines_that_win(state),
    ]
    expected = evidence.expected_scores(state)
    if confirmation and confirmation.complete and not confirmation.outdated:
        said = [" ".join([said[0], *standing]), *said[1:], *expected, *caveats]
    else:
        margins = _margins(review, winner)
        said = [_outcome(review, winner), *expected, *standing, *caveats, *margins, *said]
    first, *remarks = [*evidence.guessing(state), *said]
    return Verdict(first, remarks)


def _outcome(review: Review, winner: Trial) -> str:
    state = review.state
    score = f"{review.spec.metric} {number(winner.best_score)}"
    if review.status != "finished" and not state.confirming:
        stage = {"running": "is running", "interrupted": "was interrupted", "failed": "failed"}
        stage["waiting"] = "is waiting for room"
        return f"The search {stage[review.status]}; trial {winner.number} leads with {score}."
    won = f"Trial {winner.number} wins with" if len(state.trials) > 1 else "The one trial has"
    if blend := state.ensemble:
        won = f"An ensemble of {len(blend.members)} trials wins with"
        score = f"{review.spec.metric} {number(blend.metrics[review.spec.metric])}"
    return f"{won} {score}{evidence.against_baselines(state)}."


def ranking(spec: SearchSpec) -> str:
    """The objectives and limits, in words that follow "ranked by"."""
    ends = {"min": "lowest", "max": "highest"}
    first, *further = (f"the {ends[mode]} {name}" for name, mode in spec.objectives.items())
    first += " at the last epoch" if spec.rank == "last" else ""
    traded = f", traded against {' and '.join(further)}" if further else ""
    return first + traded + (f", within {' and '.join(spec.constraint)}" if spec.constraint else "")


def outside_limits(state: SearchState) -> list[str]:
    if not ((winner := state.winner) and winner.excess):
        return []
    values = {limit: winner.best_metrics.get(limit.metric) for limit in state.objective.limits}
    broken = {limit: value for limit, value in values.items() if limit.excess(value)}
    has = " and ".join(f"{limit.metric} {number(value)}" for limit, value in broken.items())
    if winner.repeat:
        return [f"On its fresh seed, the winner is outside the limits, with {has}."]
    limits = " and ".join(state.spec.constraint)
    return [f"No trial is within {limits}. The nearest is {winner.name}, with {has}."]


def exported_model(state: SearchState) -> list[str]:
    """Sentences on how `best/` differs from the winning trial as it was scored."""
    spec, winner, blend, said = state.spec, state.winner, state.ensemble, []
    if not (winner and state.export):
        return []
    if blend:
        members = ", ".join(f"{one.trial} ({one.weight:.0%})" for one in blend.members)
        score = f"{spec.metric} {number(blend.metrics[spec.metric])}"
        alone = f"{winner.name.capitalize()} alone has {number(winner.best_score)}"
        said.append(f"best/ is an ensemble of trials {members}, with {score}. {alone}.")
    elif spec.ensemble > 1:
        said.append(f"No ensemble beat {winner.name}, so best/ holds it alone.")
    if (refitted := state.export.refitted or []) and spec.refits_on_test_rows:
        said.append("After its test, it was trained again on all the rows, the latest too.")
    elif refitted:
        said.append("It was refitted with the validation rows; only its test scores show that.")
    held = [one.trial for one in blend.members] if blend else [winner.number]
    if spec.refit and (left := ", ".join(str(one) for one in held if one not in refitted)):
        said.append(f"Not refitted, for lack of time or as the refit diverged: trial {left}.")
    if costs := state.export.costs:
        size, rows = f"{costs.size / 1e6:,.1f} MB", counted(costs.rows, "row")
        said.append(f"It takes {size}, and predicts {rows} in {costs.seconds:.2f} s.")
    if threshold := (blend.metrics if blend else winner.best_metrics).get("threshold"):
        said += [f"Its threshold is {number(threshold)}."] if spec.code.family else []
    return said


def _no_winner(review: Review) -> str:
    trials = review.state.trials.values()
    if trials and all(trial.ending == "diverged" for trial in trials):
        return "There is no winner: every trial diverged."
    return {
        "running": "The search is running, and no trial has a score yet.",
        "waiting": "The search is waiting for room on the cluster, and spends none of its budget.",
        "interrupted": "The search was interrupted before any trial had a score.",
        "failed": "The search failed, and has no winner.",
    }.get(review.status, "The search ended with no winner.")


def _margins(review: Review, winner: Trial) -> list[str]:
    """Sentences on how far the winner is ahead of the runner-up and of the default point."""
    rivals = [one for one in review.ranked if one.number != winner.number and not one.excess]
    if winner.repeat or not rivals or winner is not review.ranked[0]:
        return []
    second, default = rivals[0], default_trial(review.state)
    if second.best_score == winner.best_score:
        said = [f"Trial {second.number} has the same score."]
    else:
        said = [f"The runner-up, trial {second.number}, has {number(second.best_score)}."]
    if review.spec.pbt:
        return [*said, *ancestry(review.state)]
    if default is winner:
        said.append("No setting beat the default point.")
    elif default and default.can_win and not default.excess:
        epoch = review.spec.true_epoch(default.epoch)
        cut = f" before it was pruned at epoch {epoch}" if default.ending == "pruned" else ""
        said.append(f"The default point reached {number(default.best_score)}{cut}.")
    if not review.confirmation:
        said.append("Each setting ran on one seed, so the lead is unconfirmed.")
    return said


def ancestry(state: SearchState) -> list[str]:
    """A sentence on the trials that the winner went on from, if it is a copy."""
    if not (ancestors := [trial.number for trial, _ in lineage(state)[:-1]]):
        return []
    return [
        f"The winner went on from {trials_named(ancestors)}, so its last settings alone may not "
        "repeat its score."
    ]


def evaluations_run(state: SearchState) -> int:
    return sum(trial.epoch - trial.inherited for trial in state.trials.values())


def pruned_trials(state: SearchState) -> list[Trial]:
    """The trials that were ended early, less those that PBT replaced, which saves nothing."""
    return [t for t in state.trials.values() if t.ending == "pruned" and not t.replaced_by]


def evaluations_saved(state: SearchState) -> int:
    """What the pruned trials had left to `stop`. With patience, they might have ended sooner."""
    pruned = pruned_trials(state) if state.spec.limited else []
    return sum(max(0, state.spec.last_evaluation - trial.epoch) for trial in pruned)


def trial_counts(state: SearchState, running: bool) -> str:
    counts = Counter(shown_status(state, trial, running) for trial in state.trials.values())
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items()))


def conditions(spec: SearchSpec) -> list[str]:
    """A sentence for each condition under which some hyperparameters are set."""
    groups: dict[str, list[str]] = {}
    for name in filter(spec.only_if.get, spec.in_use):
        groups.setdefault(show_condition(spec.only_if[name]).removeprefix(","), []).append(name)
    return [
        f"{', '.join(names)} {'are' if names[1:] else 'is'} set{condition}."
        for condition, names in groups.items()
    ]


def pinned_revisions(spec: SearchSpec) -> list[str]:
    """A sentence for each hub model or data set that the search reads at a fixed commit."""
    return [
        f"{spec.data.get(flag) or flag} is pinned at revision {commit}."
        for flag, commit in (spec.data.get("revisions") or {}).items()
    ]


def winning_settings(state: SearchState) -> dict[str, str]:
    """The winner's settings as they are shown, less the empty ones."""
    config = state.winner.config if state.winner else {}
    return {name: state.spec.show(name, value) for name, value in config.items() if value != ""}


def facts(review: Review) -> list[Fact]:
    state, spec, found = review.state, review.spec, []
    if winner := state.winner:
        epoch = spec.true_epoch(winner.best_epoch)
        source = "the ensemble" if state.ensemble else f"{winner.name}, epoch {epoch}"
        found.append(Fact(spec.metric, number(exported_score(state)), source))
    if tested := evidence.tested(state):
        rows = counted(spec.rows.get("test_rows") or 0, "row")
        metric, score, interval = tested
        detail = f"{LEVEL:.0%}: {evidence.span(interval)}, on {rows}" if interval else rows
        found.append(Fact(f"test {metric}", number(score), detail))
    for name, (ours, theirs) in written.named_text_scores(state).items():
        beside = next((f"{baseline} {number(one)}" for baseline, one in theirs.items()), "")
        found.append(Fact(name, number(ours), beside))
    trials = state.trials.values()
    found.append(Fact("trials", f"{len(trials):,}", trial_counts(state, review.running)))
    ran, saved = evaluations_run(state), evaluations_saved(state)
    pruning = f"instead of up to {spec.true_epoch(ran + saved):,}" if saved else ""
    limit = f"at most {spec.stop:,} a trial" if spec.limited else "no limit"
    found.append(Fact("epochs", f"{spec.true_epoch(ran):,}", pruning or limit))
    confirming = state.confirming_seconds
    more = f"and {duration(confirming)} to confirm" if confirming else ""
    return [*found, Fact("time", duration(state.seconds), more)]
