"""A plan: a checked spec, with the folder that it is to run in."""

import math
import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tuneyard.core.process import command
from tuneyard.core.s3 import place
from tuneyard.core.usercode import source_files
from tuneyard.errors import InputError
from tuneyard.search.records import Shortlist
from tuneyard.search.schedulers import scheduler_of
from tuneyard.search.selection import SEEDS, TOP, shortlist
from tuneyard.search.state import SearchState
from tuneyard.spec.new import Setup, new_setup
from tuneyard.spec.resume import resumed_setup
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.spec.space import FoundSpace, SpaceRef, find_space
from tuneyard.store.folder import RESULTS, SearchFolder, latest
from tuneyard.store.results import search_status


@dataclass(frozen=True, kw_only=True)
class Plan(Setup):
    folder: SearchFolder
    earlier: SearchSpec | None = None
    """The folder's spec as it was read, when the search is resumed."""
    shortlist: Shortlist | None = None
    """Set if the run is a confirmation."""

    def write(self) -> None:
        """Creates or updates the search folder. The caller holds its lock."""
        folder = self.folder
        if (folder.read_spec() if folder.exists() else None) != self.earlier:
            raise folder.busy()
        if (file := self.space_file) and file.parent != folder.code:
            sources = {path.relative_to(file.parent): path for path in source_files(file)}
            folder.keep_files(folder.code, sources)
        if self.start_files:
            folder.keep_files(folder.start, self.start_files)
        if self.spec != self.earlier:
            folder.write_spec(self.spec)


def plan_search(space: SpaceRef | None, flags: Mapping[str, Any], scratch: Path) -> Plan:
    """A new search, or with `resume` among the flags the rest of one."""
    flags = dict(flags)
    resume = flags.pop("resume", None)
    found = find_space(space, flags.get("backend")) if space is not None else None
    if resume is True and flags.get("output"):
        resume = flags["output"]
    if resume is True:
        return plan_resume(latest(found.name if found else None), found, flags, scratch)
    if resume:
        return plan_resume(SearchFolder.find(resume), found, flags, scratch)
    if found is None:
        raise InputError(f"Name a space, as in `{command('a')}`, or a search to --resume.")
    return plan_new(found, flags, scratch)


def plan_new(found: FoundSpace, flags: Mapping[str, Any], scratch: Path) -> Plan:
    setup = new_setup(found, flags, scratch, lambda given: new_folder(found.name, given.output))
    for name in {"grace_period", "reduction_factor"} & {*setup.spec.typed}:
        if name not in scheduler_of(SearchState(setup.spec)).flags:
            setup.warnings.append(f"--{name} has no effect under --schedule {setup.spec.schedule}.")
    return Plan(**vars(setup), folder=new_folder(found.name, setup.command.output))


def new_folder(space: str, output: str | None) -> SearchFolder:
    if not output:
        name = re.sub(r"[^\w.-]", "_", space) + time.strftime("-%Y%m%d-%H%M%S")
        # Two searches may start within one second.
        output = str(RESULTS / f"{name}-{uuid.uuid4().hex[:4]}")
    folder = SearchFolder(place(output))
    folder.check_unused()
    return folder


def plan_resume(
    folder: SearchFolder, found: FoundSpace | None, flags: Mapping[str, Any], scratch: Path
) -> Plan:
    folder.check_idle()
    state = folder.read_state()
    setup = resumed_setup(old := state.spec, folder, found, flags, scratch)
    spec = setup.spec
    if spec.stop > old.stop:
        _check_continuable(state, folder)
    if spec.params != old.params and len(state.trials) >= (spec.trials or math.inf):
        setup.warnings.append(
            f"All {spec.trials} trials have run. Raise --trials to try the new values."
        )
    listed = _unfinished_confirmation(state, spec)
    return Plan(**vars(setup), folder=folder, earlier=old, shortlist=listed)


def _check_continuable(state: SearchState, folder: SearchFolder) -> None:
    instead = f"Start a new search from its weights: --restore {folder}"
    if (family := state.spec.code.family) and family.decays:
        raise InputError(
            f"The learning rate of this search decays to zero at epoch {state.spec.stop}, so "
            f"--stop cannot be raised. {instead}"
        )
    if state.winner and not state.winner.checkpoints:
        raise InputError("Without checkpoint hooks, no trial can go on. Start a new search.")
    if not state.spec.checkpoint_at_end:
        raise InputError(
            f"With --checkpoint_at_end off, ended trials keep no state to go on from. {instead}"
        )


def _unfinished_confirmation(state: SearchState, spec: SearchSpec) -> Shortlist | None:
    """A plain resume finishes it. An extension sets it aside, as the finalists may change."""
    limits = ("trials", "stop", "params", "time_budget")
    extended = any(getattr(spec, name) != getattr(state.spec, name) for name in limits)
    finished = state.ended and not state.ended.error
    return state.shortlist if state.confirming and not (finished or extended) else None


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
    if spec.code.pickled:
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
