"""What a search came to, in a sentence and a few figures, and where its time went."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from tuneyard.report.plotting import ACCENT, ALARM, MUTED, SERIES, Chart, bars
from tuneyard.report.review import Review
from tuneyard.report.summary import baselines_that_win
from tuneyard.report.terminal import counted, duration, number
from tuneyard.search.objective import objective_of
from tuneyard.search.selection import default_trial
from tuneyard.search.state import SearchState, Trial
from tuneyard.store.results import trial_status


def epochs_saved(state: SearchState) -> int:
    """What the pruned trials had left to `stop`. With patience, they might have ended sooner."""
    pruned = (trial for trial in state.trials.values() if trial.ending == "pruned")
    return sum(max(0, state.spec.stop - trial.epoch) for trial in pruned)


def pruning(state: SearchState) -> str:
    trials = list(state.trials.values())
    ran, saved = sum(trial.epoch for trial in trials), epochs_saved(state)
    pruned = [trial for trial in trials if trial.ending == "pruned"]
    if not pruned:
        why = "; ASHA pruned no trial" if state.spec.schedule == "asha" else ", with no pruning"
        return f"{counted(ran, 'epoch')} ran{why}."
    start = f"{counted(ran, 'epoch')} ran. ASHA pruned {counted(len(pruned), 'trial')} and saved"
    whole = [trial.epoch for trial in trials if trial.ending in ("stop", "patience", "done")]
    if all(length == state.spec.stop for length in whole):
        return f"{start} {counted(saved, 'epoch')}, {saved / (ran + saved):.0%} of the work."
    usual = sum(whole) / len(whole)
    likely = round(sum(max(0, usual - trial.epoch) for trial in pruned))
    return (
        f"{start} up to {counted(saved, 'epoch')}, or about {likely:,} if they had ended as early "
        "as the others."
    )


def time_spent(review: Review) -> Chart:
    state, timeline, title = review.state, review.timeline, "Where the time went"
    training: dict[str | None, float] = defaultdict(float)
    for trial in state.trials.values():
        training[trial.ending] += trial.seconds
    pruned, broken = training["pruned"], training["diverged"] + training["failed"]
    total = sum(training.values())
    parts = [
        ("training, not pruned" if pruned else "training", total - pruned - broken, ACCENT),
        ("training, pruned", pruned, ACCENT),
        ("training, diverged or failed", broken, ALARM),
        ("starting up, saving", timeline.held - total, MUTED),
        (
            "export" if state.spec.code.kind == "plain" else "export, test, baselines",
            timeline.exporting,
            MUTED,
        ),
        ("confirmation", state.confirming_seconds, SERIES[1]),
    ]
    parts = [part for part in parts if part[1] > 1e-3]
    if not (parts and any(trial.epoch for trial in state.trials.values())):
        return Chart(title, "No epoch has been recorded.")
    names, seconds, colours = map(list, zip(*parts, strict=True))
    texts = [f"{each:.1f} s" if each < 9.95 else duration(each) for each in seconds]
    summed = f" Times are summed over {timeline.most_at_once} workers."
    note = pruning(state) + (summed if timeline.most_at_once > 1 else "")
    return Chart(title, note, bars(names, seconds, texts, colours))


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
    beaten = baselines_that_win(state) or _beaten_on_test(review)
    if confirmation and confirmation.complete and not confirmation.outdated:
        return Verdict(said[0], said[1:] + beaten)
    score = f"{review.spec.metric} {number(winner.best_score)}"
    if review.status != "finished" and not state.confirming:
        stage = {"running": "is running", "interrupted": "was interrupted", "failed": "failed"}
        sentence = f"The search {stage[review.status]}; trial {winner.number} leads with {score}."
    else:
        won = f"Trial {winner.number} wins with" if len(state.trials) > 1 else "The one trial has"
        sentence = f"{won} {score}{_against_baselines(review, winner)}."
    return Verdict(sentence, [*beaten, *_margins(review, winner), *said])


def _no_winner(review: Review) -> str:
    trials = review.state.trials.values()
    if trials and all(trial.ending == "diverged" for trial in trials):
        return "There is no winner: every trial diverged."
    return {
        "running": "The search is running, and no trial has a score yet.",
        "interrupted": "The search was interrupted before any trial had a score.",
        "failed": "The search failed, and has no winner.",
    }.get(review.status, "The search ended with no winner.")


def _against_baselines(review: Review, winner: Trial) -> str:
    """The strongest baseline, on validation rows."""
    spec, export = review.spec, review.state.export
    scores = {
        name: score
        for name, splits in (export.baselines if export else {}).items()
        if (score := splits["val"].get(spec.metric)) is not None
    }
    if not scores:
        return ""
    name = min(scores, key=lambda name: objective_of(spec).cost(scores[name]))
    ours, theirs = (
        objective_of(spec).cost(winner.best_score or 0),
        objective_of(spec).cost(scores[name]),
    )
    if ours < theirs:
        return f", ahead of the {name} baseline's {number(scores[name])}"
    return f", but {'only matches' if ours == theirs else 'trails'} the {name} baseline"


def _beaten_on_test(review: Review) -> list[str]:
    """The winner was picked for its validation score, and the baselines were not."""
    spec, export = review.spec, review.state.export
    metric = spec.metric.removeprefix("val_")
    if not export or metric == spec.metric or (ours := (export.test or {}).get(metric)) is None:
        return []
    return [
        f"On the test rows, the {name} baseline does better: {number(theirs)} against "
        f"{number(ours)}."
        for name, splits in export.baselines.items()
        if (theirs := splits.get("test", {}).get(metric)) is not None
        and objective_of(spec).cost(theirs) < objective_of(spec).cost(ours)
    ]


def _margins(review: Review, winner: Trial) -> list[str]:
    rivals = [trial for trial in review.ranked if trial.number != winner.number]
    if winner.repeat or not rivals or winner is not review.ranked[0]:
        return []
    second, default = rivals[0], default_trial(review.state)
    if second.best_score == winner.best_score:
        said = [f"Trial {second.number} has the same score."]
    else:
        said = [f"The runner-up, trial {second.number}, has {number(second.best_score)}."]
    if default is winner:
        said.append("No setting beat the default point.")
    elif default and default.can_win:
        cut = (
            f" before it was pruned at epoch {default.epoch}" if default.ending == "pruned" else ""
        )
        said.append(f"The default point reached {number(default.best_score)}{cut}.")
    if not review.confirmation:
        said.append("Each setting ran on one seed, so the lead is unconfirmed.")
    return said


def facts(review: Review) -> list[Fact]:
    state, spec, found = review.state, review.spec, []
    if winner := state.winner:
        source = f"{winner.name}, epoch {winner.best_epoch}"
        found.append(Fact(spec.metric, number(winner.best_score), source))
        name = spec.metric.removeprefix("val_")
        test = (state.export.test or {}).get(name) if state.export else None
        if test is not None and name != spec.metric:
            rows = counted(spec.rows.get("test_rows") or 0, "row")
            found.append(Fact(f"test {name}", number(test), f"{rows}, not used to choose"))
    trials = state.trials.values()
    counts = Counter(trial_status(state, trial, review.running) for trial in trials)
    states = ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items()))
    found.append(Fact("trials", f"{len(trials):,}", states))
    ran = sum(trial.epoch for trial in trials)
    pruning = f"instead of up to {ran + epochs_saved(state):,}" if epochs_saved(state) else ""
    found.append(Fact("epochs", f"{ran:,}", pruning or f"at most {spec.stop:,} a trial"))
    confirming = state.confirming_seconds
    more = f"and {duration(confirming)} to confirm" if confirming else ""
    return [*found, Fact("time", duration(state.seconds), more)]
