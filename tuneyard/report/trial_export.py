"""What `export` prints, before and after."""

import math

from tuneyard.decisions.state import SearchState
from tuneyard.decisions.trial import Trial
from tuneyard.engine.resources import TrialResources
from tuneyard.engine.trial_export import TrialPlan
from tuneyard.report import evidence, verdict
from tuneyard.report.terminal import Terminal, shown_score

_TIMINGS = ("predict_ms", "rows_per_second")
"""They differ from one run to the next, and so say nothing of the weights."""


def print_export_plan(terminal: Terminal, plan: TrialPlan, resources: TrialResources) -> None:
    for warning in [*plan.warnings, *([] if plan.kept_parts else resources.notices)]:
        terminal.warn(warning)
    how = "from its checkpoint" if plan.kept_parts else "by training it again from its own seed"
    terminal.say(f"Exporting {plan.trial.name} of {plan.origin}, {how}.")


def print_export(terminal: Terminal, state: SearchState, listed: Trial, output: str) -> None:
    """`state` is that of the search which exported the trial, and `listed` the trial as it was."""
    trial, spec = state.trials[listed.number], state.spec
    names = [name for name in state.objective.metrics if name not in _TIMINGS] or ["val_loss"]
    now, before = ([one.best_metrics.get(name) for name in names] for one in (trial, listed))
    epoch = spec.true_epoch(trial.best_epoch)
    terminal.say(f"\nWrote {listed.name} to {output}", "bold green")
    if not trial.seconds:
        terminal.say(f"At epoch {epoch} it has {_in_words(names, now)}, as on the leaderboard.")
    elif all(map(_is_same, now, before)):
        terminal.say(f"Trained again, it reached the same score: {_in_words(names, now)}.")
    else:
        terminal.warn(
            f"Trained again, it reached {_in_words(names, now, 7)}, where the leaderboard has "
            f"{_in_words(names, before, 7)}. Other hardware, other libraries or unseeded code "
            "can cause that."
        )
    for sentence in [*verdict.exported_model(state), *evidence.expected_scores(state)]:
        terminal.say(sentence)


def _is_same(now: float | None, before: float | None) -> bool:
    if now is None or before is None:
        return now == before
    return math.isclose(now, before, rel_tol=1e-6)


def _in_words(names: list[str], scores: list[float | None], digits: int = 0) -> str:
    return ", ".join(
        f"{name} {score:.{digits}g}" if score and digits else f"{name} {shown_score(name, score)}"
        for name, score in zip(names, scores, strict=True)
    )
