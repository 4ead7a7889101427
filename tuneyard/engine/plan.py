"""A plan: a checked spec, with the folder that it is to run in."""

import copy
import math
import pickle
import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ray import tune

from tuneyard.core.domains import Complete
from tuneyard.core.process import command
from tuneyard.core.s3 import place
from tuneyard.core.usercode import (
    PICKLED,
    PICKLED_METRICS,
    PICKLED_MODEL,
    PICKLED_OBJECTS,
    PICKLED_SPACE,
    PICKLED_TRAINABLE,
    Observer,
    source_files,
)
from tuneyard.engine import ray_compat
from tuneyard.errors import InputError
from tuneyard.search.records import Shortlist
from tuneyard.search.samplers import as_it_is, sampler_of
from tuneyard.search.schedulers import scheduler_of
from tuneyard.search.selection import SEEDS, TOP, shortlist
from tuneyard.search.state import SearchState
from tuneyard.spec import functions
from tuneyard.spec.new import Setup, new_setup
from tuneyard.spec.resume import resumed_setup
from tuneyard.spec.script import script_space
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.spec.space import FoundSpace, SpaceRef, TunerSpace, find_space
from tuneyard.store.folder import RESULTS, SearchFolder, latest
from tuneyard.store.results import search_status

_TUNER_FILE = "space"


@dataclass(frozen=True, kw_only=True)
class Plan(Setup):
    folder: SearchFolder
    earlier: SearchSpec | None = None
    """The folder's spec as it was read, when the search is resumed."""
    shortlist: Shortlist | None = None
    """Set if the run is a confirmation."""
    retry_failed: bool = False
    tuner_file: Path | None = None
    """A `Tuner`'s pickled space."""

    @property
    def complete(self) -> Complete:
        return partial(functions.complete, self.found.space) if self.found else as_it_is

    @property
    def observer(self) -> Observer | None:
        space = self.found and self.found.space
        return space.observer if isinstance(space, TunerSpace) else None

    def write(self) -> None:
        """Creates or updates the search folder. The caller holds its lock."""
        folder = self.folder
        if (folder.read_spec() if folder.exists() else None) != self.earlier:
            raise folder.busy()
        if (file := self.space_file) and file.parent != folder.code:
            sources = {path.relative_to(file.parent): path for path in source_files(file)}
            folder.keep_files(folder.code, sources)
        if self.tuner_file:
            folder.keep_files(folder.code, {Path(PICKLED_SPACE): self.tuner_file})
        if self.start_files:
            folder.keep_files(folder.start, self.start_files)
        if self.spec != self.earlier:
            folder.write_spec(self.spec)


def plan_search(space: SpaceRef | None, flags: Mapping[str, Any], scratch: Path) -> Plan:
    """A new search, or with `resume` among the flags the rest of one."""
    flags = dict(flags)
    resume = flags.pop("resume", None)
    if space == "script":
        space, flags = script_space(flags)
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
    found, warnings = _with_resources(found)
    setup = new_setup(found, flags, scratch, lambda given: new_folder(found.name, given.output))
    for name in {"grace_period", "reduction_factor"} & {*setup.spec.typed}:
        if name not in scheduler_of(SearchState(setup.spec)).flags:
            setup.warnings.append(f"--{name} has no effect under --schedule {setup.spec.schedule}.")
    setup.warnings.extend(warnings)
    if setup.spec.warm_start:
        setup = replace(setup, spec=_with_lessons(setup.spec))
    folder = new_folder(found.name, setup.command.output)
    plan = _packed(Plan(**vars(setup), folder=folder), scratch)
    sampler_of(SearchState(plan.spec)).propose(0, plan.complete)  # The space's functions may fail.
    return plan


def _with_lessons(spec: SearchSpec) -> SearchSpec:
    from tuneyard.search.bayes import MOST_LESSONS, lesson_from

    if len(spec.warm_start) > MOST_LESSONS:
        raise InputError(f"--warm_start takes at most {MOST_LESSONS} searches. Name the closest.")
    earlier = {path: SearchFolder.find(path).read_state() for path in spec.warm_start}
    return spec.model_copy(update={"lessons": [lesson_from(*one, spec) for one in earlier.items()]})


def _with_resources(found: FoundSpace) -> tuple[FoundSpace, list[str]]:
    """The space with the `cpu` and `gpu` of `tune.with_resources`, and any warnings."""
    space = copy.copy(found.space)
    asked = ray_compat.requested_resources(found.trainable, isinstance(space, TunerSpace))
    if asked is None:
        return found, []
    if not isinstance(asked, tune.PlacementGroupFactory):
        return found, ["Resources that depend on the config are not used. Set --cpu and --gpu."]
    first, *more = asked.bundles
    space.flags = space.flags | {"cpu": first.get("CPU") or 1, "gpu": first.get("GPU", 0)}
    unused = [*(first.keys() - {"CPU", "GPU"}), *(["further bundles"] if more else [])]
    warnings = [f"A trial reserves CPUs and GPUs only, and not {name}." for name in unused]
    return replace(found, space=space), warnings


def _packed(plan: Plan, scratch: Path) -> Plan:
    """Code from a notebook or a script has no import path, so it travels by value."""
    if (found := plan.found) is None:
        return plan
    space, packed = found.space, {}
    if found.code.trainable == PICKLED:
        packed[PICKLED_TRAINABLE] = found.trainable
    if found.code.model == PICKLED:
        packed[PICKLED_MODEL] = space.model
    if found.code.metrics == PICKLED:
        packed[PICKLED_METRICS] = space.metrics
    if isinstance(space, TunerSpace):
        packed |= {PICKLED_OBJECTS: space.objects, _TUNER_FILE: space}
        warnings = plan.warnings + space.warnings
        plan = replace(plan, tuner_file=scratch / _TUNER_FILE, warnings=warnings)
    try:
        for name, code in packed.items():
            (scratch / name).write_bytes(ray_compat.pickled(code))
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"{found.name} cannot be sent to the workers: {error}. Create that object inside it."
        ) from None
    return plan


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
    found = found and _with_resources(found)[0]
    setup = resumed_setup(old := state.spec, folder, found, flags, scratch)
    spec = setup.spec
    if spec.stop > old.stop:
        _check_continuable(state, folder)
    if spec.params != old.params and len(state.trials) >= (spec.trials or math.inf):
        setup.warnings.append(
            f"All {spec.trials} trials have run. Raise --trials to try the new values."
        )
    listed = _unfinished_confirmation(state, spec)
    return _packed(Plan(**vars(setup), folder=folder, earlier=old, shortlist=listed), scratch)


def _check_continuable(state: SearchState, folder: SearchFolder) -> None:
    instead = f"Start a new search; --restore {folder} carries a network's weights over."
    if (family := state.spec.code.family) and family.decays:
        raise InputError(
            f"The learning rate of this search decays to zero at epoch {state.spec.stop}, so "
            f"--stop cannot be raised. {instead}"
        )
    if state.winner and not state.winner.checkpoints:
        raise InputError("Without checkpoints, no trial can go on. Start a new search.")
    if not state.spec.checkpoint_at_end:
        raise InputError(
            f"With --checkpoint_at_end off, ended trials keep no state to go on from. {instead}"
        )


def extends(spec: SearchSpec, old: SearchSpec) -> bool:
    """Whether it allows work that the old one did not."""
    limits = ("trials", "stop", "params", "time_budget", "target_score", "plateau")
    return any(getattr(spec, name) != getattr(old, name) for name in limits)


def _unfinished_confirmation(state: SearchState, spec: SearchSpec) -> Shortlist | None:
    """A plain resume finishes it. An extension sets it aside, as the finalists may change."""
    finished, extended = state.ended and not state.ended.error, extends(spec, state.spec)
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
    if spec.pbt:
        raise InputError(
            "A PBT winner comes from a line of trials with changing settings, so its last settings "
            "alone cannot repeat it. Run the search again with another --seed instead."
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
