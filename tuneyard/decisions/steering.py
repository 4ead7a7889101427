"""What a request may change of a search, and how the change is told."""

from tuneyard.core.domains import (
    Choice,
    Computed,
    Domain,
    active,
    is_fixed,
    outermost,
    show_condition,
)
from tuneyard.decisions.records import Steered
from tuneyard.decisions.state import SearchState
from tuneyard.errors import InputError, did_you_mean
from tuneyard.spec.search_spec import SearchSpec

NO_CHANGE = "Nothing has changed"
"""Begins the answer to a request that asks for what is so already. That is no error."""


def answer(state: SearchState, request: Steered, running: bool) -> Steered:
    """The journal's line for a request: the part of it that changes something, or a refusal."""
    spec, request = state.spec, request.model_copy(update={"idle": None if running else True})
    if request.refused:
        return request
    begun = len(state.trials) - state.forks + len(state.to_add)
    changes = {
        "params": {n: one for n, one in request.params.items() if spec.params.get(n) != one},
        "trials": request.trials and max(request.trials, begun),
    }
    line = request.model_copy(update=changes)
    same = [name for name, value in line.limits.items() if value == spec.flag(name)]
    line = line.model_copy(update=dict.fromkeys(same))
    try:
        (_check_change if line.stop is None else _check_stop)(state, line)
    except InputError as error:
        return Steered(request=line.request, by=line.by, idle=line.idle, refused=str(error))
    return line


def _check_stop(state: SearchState, line: Steered) -> None:
    if line.stop == "search":
        if line.idle:
            ending = "has ended" if state.ended else "is not running"
            raise InputError(f"{NO_CHANGE}: the search {ending}.")
    elif (trial := state.named(str(line.stop))).ending or trial.stopped:
        raise InputError(f"{NO_CHANGE}: {trial.name} has ended.")


def _check_change(state: SearchState, line: Steered) -> None:
    spec = state.spec
    if not (line.params or line.limits or line.add):
        raise InputError(f"{NO_CHANGE}: the search has those settings, or has begun more trials.")
    if not line.changes_work:
        return
    if state.confirming and not state.ended:
        raise InputError("The search is being confirmed. Steer it when that has finished.")
    if spec.pbt and (line.params or line.add or line.trials):
        raise InputError(
            "PBT keeps its population, and moves its settings by itself. Steer its --time_budget "
            "or --concurrency, or stop a trial."
        )
    steered = spec.changed(params=spec.params | line.params)
    for name, domain in line.params.items():
        _check_values(spec, name, domain)
        if name not in steered.in_use:
            needs = show_condition(spec.only_if[name]).removeprefix(",")
            raise InputError(f"{name} counts{needs}, which holds in no new trial.", name)
        listed = spec.sampler == "grid" or name in (*spec.crossed, *spec.data.get("choices", ()))
        if listed and not isinstance(domain, Choice):
            raise InputError(f"The search goes through each value of {name}. List values.", name)
    if line.add and (twin := _twin(state, steered, line.add)):
        if line.params or line.limits:
            raise InputError(f"--add is of no use: {twin} has those settings. Leave it out.", "add")
        raise InputError(f"{NO_CHANGE}: {twin} has those settings.")


def _check_values(spec: SearchSpec, name: str, domain: Domain) -> None:
    if (had := spec.widest.params.get(name)) is None:
        known = did_you_mean(name, spec.params)
        raise InputError(f"The search does not set {name}, so it cannot be steered. {known}", name)
    if Computed() in (had, domain):
        raise InputError(f"A function of the space computes {name}. Start a new search.", name)
    family, reason = spec.code.family, None
    if spec.has_functions:
        reason = "the space's functions may allow no more"
    elif family and name in family.listable:
        reason = "the data is prepared for these only"
    elif family and any(name in one for one in family.conditions(spec.widest.params).values()):
        reason = "other settings depend on these"
    elif family and spec.restore and name in family.shape:
        reason = "the restored weights have that shape only"
    has_gaps = isinstance(had, Choice) and not isinstance(domain, Choice)
    if reason and (has_gaps or any(value not in had for value in outermost(domain))):
        raise InputError(f"{name} must stay within {had}: {reason}.", name)


def _twin(state: SearchState, spec: SearchSpec, added: dict[str, object]) -> str | None:
    """Checks the settings, and names any trial that has them already."""
    for name, value in added.items():
        _check_values(state.spec, name, Choice(values=[value]))
    fixed = {name: outermost(one)[0] for name, one in spec.params.items() if is_fixed(one)}
    for name in added.keys() - active(fixed | added, spec.only_if).keys():
        needs = ", ".join(spec.only_if[name])
        raise InputError(f"{name} depends on {needs}. Add a value with which it counts.", "add")
    if added in state.to_add:
        return "a trial that is about to begin"
    whole = active(fixed | added, spec.only_if)
    is_whole = whole.keys() == active(dict.fromkeys(spec.params) | whole, spec.only_if).keys()
    alike = (one for one in state.trials.values() if whole.items() <= one.config.items())
    return next((trial.name for trial in alike if trial.added or is_whole), None)


def describe(line: Steered, spec: SearchSpec) -> str:
    """What a request did, as a sentence about whoever sent it."""
    if line.stop is not None:
        did = ["stopped the search" if line.stop == "search" else f"stopped trial {line.stop}"]
    else:
        values = {name: f"{value:g}" for name, value in line.limits.items()}
        values |= {name: spec.changed(params=line.params).show_domain(name) for name in line.params}
        did = [f"set {name}: {value}" for name, value in values.items()]
        did += [f"added a trial with {spec.show_config(line.add, line.add)}"] if line.add else []
    return f"{line.by or 'Someone'} {'; '.join(did)}."
