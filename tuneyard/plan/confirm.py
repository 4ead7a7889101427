"""Plans a confirmation: the search's own code and data split, and a shortlist to train again."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuneyard.console.commands import command
from tuneyard.errors import InputError
from tuneyard.plan.plan import Plan
from tuneyard.plan.resume import plan_resume
from tuneyard.store.finalists import SEEDS, TOP, shortlist
from tuneyard.store.folder import SearchFolder
from tuneyard.store.leaderboard import search_status
from tuneyard.store.records import Shortlist
from tuneyard.store.state import SearchState
from tuneyard.usercode import PICKLED


def plan_confirm(
    folder: SearchFolder,
    top: int | None,
    seeds: int | None,
    flags: Mapping[str, Any],
    scratch: Path,
) -> Plan:
    folder.check_idle()
    state = folder.read_state()
    status, spec = search_status(state, running=False), state.spec
    if status != "finished" and not state.confirming:
        raise InputError(
            f"{folder} {'has failed' if status == 'failed' else 'was interrupted'}, so its "
            f"finalists are not known yet. Finish it first:\n  {command('--resume', folder)}"
        )
    if PICKLED in (spec.code.trainable, spec.code.model):
        raise InputError(
            f"{spec.space} was defined in a notebook or script, so confirm cannot load it. To "
            "confirm a search, start it from a space file."
        )
    listed, warnings = settle_shortlist(state, top, seeds)
    plan = plan_resume(folder, None, flags, scratch)
    return replace(plan, shortlist=listed, warnings=plan.warnings + warnings)


def settle_shortlist(
    state: SearchState, top: int | None, seeds: int | None
) -> tuple[Shortlist, list[str]]:
    """A flag left out stays as it last was. Neither falls below a finished confirmation's."""
    last, finished = state.shortlist, state.confirmed and state.confirmed.shortlist
    sizes = {
        "top": top or (last.top if last else TOP),
        "seeds": seeds or (last.seeds if last else SEEDS),
    }
    warnings = []
    for name, size in sizes.items():
        if size < (had := getattr(finished, name, 0)):
            sizes[name] = had
            warnings.append(f"--{name} stays at {had}: repeats that have been judged still count.")
    return shortlist(state, **sizes), warnings
