"""The goals that end a search early: how they are announced, said to be met, and raised."""

from tuneyard.decisions.state import SearchState
from tuneyard.report.terminal import counted
from tuneyard.spec.search_spec import SearchSpec


def announced(spec: SearchSpec) -> list[str]:
    """A line of the plan for each goal that is set."""
    lines = []
    if spec.target_score is not None:
        lines.append(f"It ends once {spec.metric} reaches {spec.target_score:g}")
    if spec.plateau:
        lines.append(f"It ends after {counted(spec.plateau, 'trial')} in a row with no gain")
    return lines


def met(state: SearchState) -> list[str]:
    """A sentence on the goal that ended the search, if one did."""
    spec, goal = state.spec, state.goal_met
    if not (state.ended and goal):
        return []
    if goal == "target_score":
        return [f"--{goal} ended the search: {spec.metric} reached {spec.target_score:g}."]
    gain = "joined the front" if spec.further_objectives else "did better"
    return [f"--{goal} ended the search: of {spec.plateau} trials in a row, none {gain}."]


def raised(state: SearchState) -> dict[str, float]:
    """The goal that is met, with a value that lets the search go on.

    Empty for a target score too, as only the user can name a better one.
    """
    return {"plateau": 2 * state.spec.plateau} if state.goal_met == "plateau" else {}
