"""The next steps as the report and the app word them, each with its reason and a command."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from tuneyard.core.domains import Choice, Range
from tuneyard.decisions.samplers import trial_limit
from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.report.commands import Commands, needs_python, new_search
from tuneyard.report.confirmation import Confirmation
from tuneyard.report.review import Review, first_failure
from tuneyard.report.steps import Confirm, Edge, NextSteps
from tuneyard.report.terminal import counted, duration, number, out_of
from tuneyard.store.results import ACTIVE, population

_OBSTACLES = {
    "decay": "The learning rate decays to zero at --stop",
    "no_state": "No trial kept the state to go on from",
}


@dataclass(frozen=True)
class Advice:
    title: str
    text: str
    command: str | None = None
    """For a shell; or a line of Python, if the space exists only in a notebook or script."""


def advise(review: Review) -> list[Advice]:
    if review.status in ACTIVE:
        return []
    steps = NextSteps(review.state, review.folder)
    commands = Commands(review.spec, review.folder, review.on_sagemaker, portable=True)
    if steps.finished:
        found = list(_improvements(review, steps, commands))
    else:
        found = [_go_on(steps, commands)]
    if failed := first_failure(review.state):
        title = f"See why {failed.name} failed"
        found.append(Advice(title, "This shows what it printed.", commands.logs(failed)))
    return found


def _improvements(review: Review, steps: NextSteps, commands: Commands) -> Iterator[Advice]:
    if steps.used_up:
        yield Advice("No setting is left to try", used_up_notice(review.state))
    if edges := steps.edges:
        yield _at_an_edge(review, steps, edges, commands)
    if winner := steps.still_improving:
        yield _still_improving(review, steps, winner, commands)
    if steps.out_of_time:
        spec = review.spec
        ended = sum(one.ending not in (None, "time_budget") for one in population(review.state))
        done = out_of(ended, trial_limit(review.state), "trial")
        text = f"{duration(spec.time_budget or 0)} was enough for {done}."
        yield Advice("The time budget ended the search", text, commands.resume(steps.more_time))
    yield from _in_doubt(review, steps.confirm, commands)


def _go_on(steps: NextSteps, commands: Commands) -> Advice:
    line = commands.go_on(steps.open_shortlist, mended=steps.failed)
    if not steps.failed:
        what = "confirmation" if steps.open_shortlist else "search"
        return Advice(f"The {what} is unfinished", "Committed work is kept.", line)
    text = "Failed trials go on from their checkpoints, and the others are kept."
    if steps.spec.code.stored:
        restore = f"Tuner.restore({str(commands.folder.path)!r}, trainable)"
        text += f" This runs the stored code. For mended code, call {restore}."
    return Advice("Mend the fault, then go on", text, line)


def used_up_notice(state: SearchState) -> str:
    return (
        f"The space is used up after {counted(len(state.trials), 'trial')}: every setting has been "
        "tried, so more trials would run nothing. To search further, list more values, or start a "
        "new search with wider ranges or finer steps."
    )


def _at_an_edge(review: Review, steps: NextSteps, edges: list[Edge], commands: Commands) -> Advice:
    spec, places = review.spec, []
    for edge in edges:
        near = "near" if isinstance(edge.wider, Range) else "at"
        value, end = spec.show(edge.name, edge.value), "top" if edge.upper else "bottom"
        places.append(f"{edge.name} {value} is {near} the {end} of {spec.show_domain(edge.name)}")
    title = "The winner sits at a range's edge"
    text = f"Its {'; its '.join(places)}. Something better may lie beyond."
    wider = {edge.name: edge.wider for edge in edges}
    by_flags = not spec.has_functions  # No flag can widen what a function asks for.
    if by_flags and all(isinstance(domain, Choice) for domain in wider.values()):
        text += " This adds to the same search."
        return Advice(title, text, commands.resume(steps.more_trials | steps.more_time, wider))
    if by_flags and not needs_python(spec, review.folder):
        text += " This steers the same search, whose sampler learns from the trials so far."
        return Advice(title, text, commands.steer(wider, steps.more_trials | steps.more_time))
    wanted = "; ".join(f"{name} {domain}" for name, domain in wider.items())
    return Advice(title, f"{text} Try {wanted} in your code, and start a new search.")


def _still_improving(review: Review, steps: NextSteps, winner: Trial, commands: Commands) -> Advice:
    spec, title = review.spec, "The winner was still improving"
    text = f"Its best epoch was {spec.true_epoch(winner.best_epoch)} of {spec.stop}"
    end = spec.last_evaluation
    earlier = winner.history[: min(winner.best_epoch - 1, end - max(1, end // 5))]
    if scores := [score for row in earlier if (score := row.get(spec.metric)) is not None]:
        gain = abs(min(scores, key=review.objective.cost) - (winner.best_score or 0))
        last = spec.true_epoch(end - len(earlier))
        span = "epoch" if last == 1 else counted(last, "epoch")
        text += f", and {spec.metric} improved by {number(gain)} in the last {span}"
    # The winner may be a repeat, and only the search's own trials go on.
    if (obstacle := steps.obstacle_to_more_epochs(review.best_trial)) is None:
        return Advice(title, f"{text}. This trains on.", commands.resume(steps.more_epochs))
    text += f". {_OBSTACLES[obstacle]}, so more epochs need a new search."
    return Advice(title, text, new_search(review, "longer", stop=steps.more_epochs["stop"]))


def _in_doubt(review: Review, step: Confirm | None, commands: Commands) -> Iterator[Advice]:
    last, line = review.confirmation, commands.confirm(step.top, step.seeds) if step else None
    if step and step.reason == "unconfirmed":
        text = "Retrain the best settings on fresh seeds, to see whether the lead is real or luck."
        yield Advice("Confirm the winner", text, line)
    elif last and step and step.reason == "outdated":
        yield Advice("Confirm again", last.outdated or "It did not run all its repeats.", line)
    elif last and last.tied:
        text = (
            f"{last.seeds} seeds cannot tell them apart. Take any: trial "
            f"{_quickest_of_the_tied(review.state, last)} was the quickest to train."
        )
        more = " If a small difference matters, add seeds." if step else ""
        yield Advice("The finalists are tied", text + more, line)


def _quickest_of_the_tied(state: SearchState, confirmation: Confirmation) -> int:
    """Timed on the repeats, since in the search a finalist may have been pruned or cut short."""
    tied = [confirmation.finalists[0], *confirmation.tied]
    seconds: dict[int, list[float]] = {finalist.trial: [] for finalist in tied}
    for repeat in state.repeats.values():
        if repeat.number in seconds and repeat.ending and repeat.can_win:
            seconds[repeat.number].append(repeat.seconds)
    return min(seconds, key=lambda trial: statistics.mean(seconds[trial] or [math.inf]))
