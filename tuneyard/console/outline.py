"""What is printed before a search runs: the data as it was understood, and the plan."""

from tuneyard.console.confirming import outline
from tuneyard.console.tables import counted, duration
from tuneyard.console.terminal import Terminal
from tuneyard.engine.resources import Allotment
from tuneyard.engine.sampling import planned_trials
from tuneyard.hooks import Prepared
from tuneyard.spec import SearchSpec
from tuneyard.store.folder import SearchFolder
from tuneyard.store.records import Shortlist

_SAMPLERS = {"grid": "from the grid", "random": "drawn at random", "tpe": "drawn by TPE"}


def print_plan(
    terminal: Terminal,
    spec: SearchSpec,
    folder: SearchFolder,
    prepared: Prepared | None,
    warnings: list[str],
    allotment: Allotment,
    listed: Shortlist | None = None,
) -> None:
    doing = "Confirming" if listed else "Resuming" if folder.exists() else "Search"
    terminal.say(f"{doing} {spec.space} in {folder}", "bold")
    if prepared and not listed:
        terminal.say("Data", "bold")
        for line in prepared.summary:
            terminal.say(f"  {line}")
    terminal.say("Plan", "bold")
    for line in outline(folder.read_state(), listed) if listed else _search_outline(spec):
        terminal.say(f"  {line}")
    size = f"{spec.cpu:g} CPU and {allotment.gpus:g} GPU"
    spread = f"{allotment.nodes} nodes with {size} each" if allotment.nodes > 1 else size
    terminal.say(f"  {allotment.concurrency} at a time, each on {spread}")
    if spec.chosen_backend:
        terminal.say(f"  Backend: {spec.backend}")
    terminal.say(f"  MLflow: {spec.mlflow}")
    for warning in [*(prepared.warnings if prepared else []), *warnings]:
        terminal.warn(warning)
    for notice in allotment.notices:
        terminal.alert(notice)


def _search_outline(spec: SearchSpec) -> list[str]:
    budget = f", within {duration(spec.time_budget)}" if spec.time_budget else ""
    best = "lowest" if spec.mode == "min" else "highest"
    trials = f"{counted(planned_trials(spec), 'trial')} {_SAMPLERS[spec.sampler]}"
    limits = [f"At most {counted(spec.stop, 'epoch')} each"]
    if spec.patience:
        limits.append(f"patience {spec.patience}")
    if rungs := [str(rung) for rung in spec.rungs if rung < spec.stop]:
        limits.append(f"ASHA prunes after epoch {', '.join(rungs)}")
    return [
        f"{trials}{budget}, ranked by the {best} {spec.metric}",
        "; ".join(limits),
        *(f"{name}: {domain}" for name, domain in spec.params.items()),
    ]
