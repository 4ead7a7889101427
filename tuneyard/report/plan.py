"""The plan that is printed before a search or a confirmation starts."""

from collections.abc import Iterator
from pathlib import Path

from tuneyard.core.declaring import fields
from tuneyard.core.domains import show_condition
from tuneyard.decisions.records import Shortlist
from tuneyard.decisions.samplers import sampler_of, trial_limit
from tuneyard.decisions.schedulers import scheduler_of
from tuneyard.decisions.selection import begun_repeats, default_trial
from tuneyard.decisions.state import SearchState
from tuneyard.engine.plan import Plan
from tuneyard.engine.resources import TrialResources
from tuneyard.report import goals
from tuneyard.report.terminal import Terminal, counted, duration
from tuneyard.report.verdict import ranking
from tuneyard.spec.request import FLAG_PREFIX, RESERVED, flag_groups
from tuneyard.spec.search_spec import NO_LIMIT, Code, SearchSpec


def print_plan(terminal: Terminal, plan: Plan, resources: TrialResources, scratch: Path) -> None:
    spec, folder, prepared, listed = plan.spec, plan.folder, plan.prepared, plan.shortlist
    doing = "Confirming" if listed else "Resuming" if plan.has_run else "Search"
    terminal.say(f"{doing} {spec.space} in {folder}", "bold")
    if prepared and not listed:
        terminal.say("Data", "bold")
        for line in prepared.summary:
            terminal.say(f"  {line}")
    terminal.say("Plan", "bold")
    for line in _confirmation(folder.read_state(), listed) if listed else _search(spec):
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


def _search(spec: SearchSpec) -> list[str]:
    state = SearchState(spec)
    budget = f", within {duration(spec.time_budget)}" if spec.time_budget else ""
    count = counted(planned, "trial") if (planned := trial_limit(state)) else "Any number of trials"
    trials = f"{count} {sampler_of(state).description}"
    return [
        f"{trials}{budget}, ranked by {ranking(spec)}",
        _trial_limits(spec, scheduler_of(state).description),
        *(f"{n}: {spec.show_domain(n)}{show_condition(spec.only_if.get(n))}" for n in spec.in_use),
        *_shared_names(spec),
        *_extras(spec),
        *filter(None, [_retention(spec), _cost_of_a_kill(spec.code)]),
    ]


def _shared_names(spec: SearchSpec) -> Iterator[str]:
    """How to reach each flag that has the name of a hyperparameter."""
    family = spec.code.family
    flags = {*fields(*flag_groups(family)), "epochs"}.difference(family.listable if family else ())
    for name in filter(flags.__contains__, spec.params):
        if name in RESERVED:
            yield f"--{name} is a flag. For the hyperparameter, give --set {name}=VALUE"
        else:
            yield f"--{name} is the hyperparameter. For the flag, give --{FLAG_PREFIX}{name}"


def _trial_limits(spec: SearchSpec, pruning: str) -> str:
    end = f"At most {counted(spec.stop, 'epoch')} each" if spec.limited else "Each runs to its end"
    patience = f"patience {spec.patience}" if spec.patience else ""
    rows = round(spec.rows.get("train_rows", 0) / spec.evaluations)
    scored = f"scored every {counted(rows, 'row')}" if spec.evaluations > 1 else ""
    return "; ".join(filter(None, [end, scored, patience, pruning]))


def _extras(spec: SearchSpec) -> list[str]:
    listed, learnt = len(spec.portfolio), sum(len(lesson.configs) for lesson in spec.lessons)
    lines = {
        f"The sampler learns from {counted(learnt, 'trial')} of earlier searches": learnt > 0,
        **dict.fromkeys(goals.announced(spec), True),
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
        best = f" and the best by {retention.metric}" if retention.metric else ""
        which = f"{counted(retention.count + bool(best), 'checkpoint')} at most: the latest{best}"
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


def _confirmation(state: SearchState, listed: Shortlist) -> list[str]:
    spec, default = state.spec, default_trial(state)
    begun = begun_repeats(state, listed)
    done = sum(one.ending not in (None, "failed") and not state.cut_short(one) for one in begun)
    pruned = any(trial.ending == "pruned" for trial in state.trials.values())
    best = "lowest" if spec.mode == "min" else "highest"
    lines = [
        f"{counted(len(listed.trials), 'finalist')} on {listed.seeds} fresh seeds each, ranked by "
        f"the {best} mean {spec.metric}" + (f"; {done} repeats are done already" if done else ""),
        _trial_limits(spec, "none is pruned" if pruned else ""),
    ]
    for trial in map(state.find, listed.trials):
        role = " (the default point)" if trial is default else ""
        settings = spec.show_config(trial.config, spec.searched)
        lines.append(f"{trial.name}{role}: {settings}".rstrip(": "))
    return lines
