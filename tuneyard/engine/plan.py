"""A plan: a checked spec, with the code that it is to run and the folder that it is to run in."""

import copy
import math
import pickle
import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle
import ray.cloudpickle
from ray import tune

from tuneyard.core import usercode
from tuneyard.core.credentials import masked_pickle
from tuneyard.core.domains import Complete
from tuneyard.core.family import Config
from tuneyard.core.flags import LIMITS
from tuneyard.core.process import command
from tuneyard.core.s3 import local_copy, place
from tuneyard.core.script import is_settings
from tuneyard.decisions.records import Shortlist
from tuneyard.decisions.samplers import sampler_of
from tuneyard.decisions.schedulers import scheduler_of
from tuneyard.decisions.selection import SEEDS, TOP, shortlist
from tuneyard.decisions.sources import RepeatedFinalists, Retry, SampledTrials, TrialSource
from tuneyard.decisions.state import SearchState
from tuneyard.engine import program, ray_compat
from tuneyard.engine.pickling import pickled
from tuneyard.errors import CodeChanged, InputError, about_flag
from tuneyard.spec import functions
from tuneyard.spec.new import new_setup
from tuneyard.spec.request import FLAG_PREFIX, prefixed
from tuneyard.spec.resolve import Setup, resolve
from tuneyard.spec.resume import resumed_setup
from tuneyard.spec.script import script_space, with_spellings
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.spec.space import FoundSpace, SpaceRef, StoredSpace, find_space
from tuneyard.store.folder import RESULTS, SearchFolder, latest
from tuneyard.store.results import search_status
from tuneyard.store.trial_files import listing
from tuneyard.store.writing import answer_requests


@dataclass(frozen=True, kw_only=True)
class Plan(Setup):
    folder: SearchFolder
    earlier: SearchSpec | None = None
    """The folder's spec as it was read, when the search is resumed."""
    is_named: bool = True
    """Whether the space was named, and not taken from the folder."""
    has_run: bool = False
    """A detached search has its folder before its first run."""
    shortlist: Shortlist | None = None
    """Set if the run is a confirmation."""
    retry: Retry | None = None
    code: Path | None = None
    """The folder that is to become the search's `code/`, unless it has it already."""
    notices: list[str] = field(default_factory=list)
    """What the journal is to say of this run."""

    @property
    def complete(self) -> Complete:
        return partial(functions.complete, self.found.space)

    @property
    def runs_here(self) -> bool:
        """Whether it runs in this process, with no cluster."""
        return self.command.debug

    def source(self, state: SearchState) -> TrialSource:
        if self.shortlist:
            return RepeatedFinalists(state, self.shortlist)
        return SampledTrials(state, self.complete, self.found.space.observer, self.retry)

    def placement(self, config: Config | None) -> tune.PlacementGroupFactory | None:
        """What the code asks of Ray for a trial, if `--cpu` and `--gpu` do not say it all.

        With no config: what it asks for every trial.
        """
        spec, trainable = self.spec, self.found.trainable
        asked = usual = _usual_resources(trainable, spec.code.stored)
        if config is not None:
            live = usercode.live_config(config, self.found.space.objects)
            asked = ray_compat.requested_resources(trainable, live, spec.code.stored)
        if not asked or spec.code.family:
            return None
        first, *more = asked.bundles
        if asked == usual and not (more or first.keys() - {"CPU", "GPU"}):
            return None
        first |= {name.upper(): spec.flag(name) for name in spec.typed_flags & {"cpu", "gpu"}}
        return tune.PlacementGroupFactory([first, *more], asked.strategy)

    def check_unchanged(self) -> None:
        """Raises if another process has written the folder since this plan was made."""
        if (self.folder.read_spec() if self.folder.exists() else None) != self.earlier:
            raise self.folder.busy()

    def write(self) -> None:
        """Creates or updates the search folder. The caller holds its lock."""
        folder = self.folder
        self.check_unchanged()
        for source, target in ((self.code, folder.code), (self.start, folder.start)):
            if source and (files := listing(source)):
                folder.keep_files(target, {Path(name): source / name for name in files})
        if self.frame_files:
            folder.keep_files(folder.frames, {Path(file.name): file for file in self.frame_files})
        # A script that runs in the search's copy of it is still known by its own folder.
        code = self.spec.code if self.is_named or not self.earlier else self.earlier.code
        spec = self.spec.changed(code=code)
        if spec != self.earlier:
            folder.write_spec(spec)
        folder.requests.open()
        answer_requests(folder)


def plan_search(space: SpaceRef | None, flags: Mapping[str, Any], scratch: Path) -> Plan:
    """A new search, or with `resume` among the flags the rest of one."""
    rest = dict(flags)
    resume = rest.pop("resume", None)
    if space == "script":
        space, rest = script_space(rest)
    backend = rest.get(f"{FLAG_PREFIX}backend", rest.get("backend"))
    found = find_space(space, backend) if space is not None else None
    if resume:
        named = rest.get("output") if resume is True else resume
        folder = SearchFolder.find(named) if named else latest(found.name if found else None)
        plan = plan_resume(folder, found, rest, scratch)
    elif found:
        plan = plan_new(found, rest, scratch)
    else:
        raise InputError(f"Name a space, as in `{command('a')}`, or a search to --resume.")
    return replace(plan, spec=with_spellings(plan.spec, flags)) if plan.spec.code.command else plan


def plan_new(found: FoundSpace, flags: Mapping[str, Any], scratch: Path) -> Plan:
    setup = resolve(_with_resources(found), flags)
    folder = new_folder(found.name, setup.command.output)
    setup = new_setup(setup, scratch)
    for name in {"grace_period", "reduction_factor"} & setup.spec.typed_flags:
        if name not in scheduler_of(SearchState(setup.spec)).flags:
            setup.warnings.append(f"--{name} has no effect under --schedule {setup.spec.schedule}.")
    if setup.spec.warm_start:
        setup = replace(setup, spec=_with_lessons(setup.spec))
    plan = Plan(**vars(setup), folder=folder, code=pack(setup, folder, scratch, is_named=True))
    plan.warnings.extend(found.space.warnings)
    sampler_of(SearchState(plan.spec)).propose(0, plan.complete)  # The space's functions may fail.
    return plan


def _with_lessons(spec: SearchSpec) -> SearchSpec:
    from tuneyard.decisions.bayes import MOST_LESSONS, lesson_from

    if len(spec.warm_start) > MOST_LESSONS:
        raise InputError(f"--warm_start takes at most {MOST_LESSONS} searches. Name the closest.")
    earlier = {path: SearchFolder.find(path).read_state() for path in spec.warm_start}
    return spec.changed(lessons=[lesson_from(*one, spec) for one in earlier.items()])


def _usual_resources(trainable: Any, any_class: bool) -> tune.PlacementGroupFactory | None:
    """None if the code asks for none, or cannot say without a config."""
    try:
        return ray_compat.requested_resources(trainable, {}, any_class)
    except (KeyError, TypeError):
        return None


def _with_resources(found: FoundSpace) -> FoundSpace:
    """The space with the `cpu` and `gpu` of `tune.with_resources`."""
    space = copy.copy(found.space)
    if not (asked := _usual_resources(found.trainable, isinstance(space, StoredSpace))):
        return found
    first = asked.bundles[0]
    space.flags = space.flags | {"cpu": first.get("CPU") or 1, "gpu": first.get("GPU", 0)}
    return replace(found, space=space)


def new_folder(space: str, output: str | None) -> SearchFolder:
    if not output:
        name = re.sub(r"[^\w.-]", "_", space) + time.strftime("-%Y%m%d-%H%M%S")
        # Two searches may start within one second.
        output = str(RESULTS / f"{name}-{uuid.uuid4().hex[:4]}")
    with about_flag("output"):
        folder = SearchFolder(place(output))
        folder.check_unused()
    return folder


def pack(setup: Setup, folder: SearchFolder, scratch: Path, is_named: bool) -> Path | None:
    """Copies the program into the scratch folder, from where the workers take it.

    Code from a notebook or a script has no import path, so it travels by value. Unless a space
    `is_named`, the search's own copy is used.

    Returns:
        What is to become the search's `code/`. None if it came from there.
    """
    code, space, target = setup.spec.code, setup.found.space, scratch / "code"
    packed, by_value = {}, list[CodeType]()
    if code.trainable == usercode.PICKLED:
        packed[usercode.PICKLED_TRAINABLE] = setup.found.trainable
    if code.model == usercode.PICKLED:
        packed[usercode.PICKLED_MODEL] = space.model
    if code.metrics == usercode.PICKLED:
        packed[usercode.PICKLED_METRICS] = space.metrics
    sources, is_own = _sources(setup, folder, is_named)
    try:
        for name, one in packed.items():
            # A model and its metrics go into the export, which loads without Ray.
            library = ray.cloudpickle if name == usercode.PICKLED_TRAINABLE else cloudpickle
            content = pickled(one, None if is_own else by_value, library=library)
            (scratch / name).write_bytes(content)
            if name == usercode.PICKLED_MODEL:
                (scratch / usercode.MASKED_MODEL).write_bytes(masked_pickle(content))
        program.copy_sources(sources, by_value, target)
        if code.metrics == usercode.PICKLED:  # For `evaluate`.
            metrics = (scratch / usercode.PICKLED_METRICS).read_bytes()
            (target / usercode.PICKLED_METRICS).write_bytes(masked_pickle(metrics))
        if isinstance(space, StoredSpace):
            (scratch / usercode.PICKLED_OBJECTS).write_bytes(pickled(space.objects))
            stored = masked_pickle(pickled(space, allow_stale=True))
            (target / usercode.PICKLED_SPACE).write_bytes(stored)
    except (TypeError, pickle.PicklingError) as error:
        problem = f"{setup.spec.space} cannot be sent to the workers: {error}."
        raise InputError(f"{problem} Create that object inside it.") from None
    return None if is_own else target


def _sources(setup: Setup, folder: SearchFolder, is_named: bool) -> tuple[dict[Path, Path], bool]:
    """The program's files by their paths in `code/`, and whether they are the search's own."""
    code = setup.spec.code
    if file := setup.space_file:
        sources = {path.relative_to(file.parent): path for path in usercode.source_files(file)}
        return sources, file.parent == folder.code
    if code.stored and not is_named:
        own = local_copy(folder.code)
        return {path.relative_to(own): path for path in own.rglob("*.py")}, True
    if code.stored:
        return program.imported_sources(Path(str(code.folder))), False
    sources = program.script_sources(code.script) if code.script else {}
    # A settings file that a resumed search has no copy of may be one that the script writes.
    settings = filter(is_settings, sources) if folder.exists() else ()
    unknown = {name for name in settings if not (folder.code / str(name)).exists()}
    return {name: sources[name] for name in sources.keys() - unknown}, False


def plan_resume(
    folder: SearchFolder, found: FoundSpace | None, flags: Mapping[str, Any], scratch: Path
) -> Plan:
    folder.check_idle()
    state = SearchState(stored := folder.read_spec(), folder.journal_reader().read())
    found = found and _with_resources(found)
    setup = resumed_setup(old := state.spec, folder, found, flags, scratch)
    spec = setup.spec
    if spec.stop > old.stop:
        _check_continuable(state, folder)
    if spec.params != old.params and len(state.trials) >= (spec.trials or math.inf):
        setup.warnings.append(
            f"All {spec.trials} trials have run. Raise --trials to try the new values."
        )
    # A plain resume finishes a confirmation. An extension sets it aside: the finalists may change.
    finished = state.ended and not state.ended.error
    extended = extends(spec, old) or state.steered_since_run
    listed = state.shortlist if state.confirming and not (finished or extended) else None
    code = pack(setup, folder, scratch, is_named=found is not None)
    plan = Plan(**vars(setup), folder=folder, earlier=stored, shortlist=listed, code=code)
    changed = _mended_files(plan, state)
    if changed and state.ranked():
        plan.notices.append(
            f"{', '.join(changed)} changed when {len(state.trials)} trials had begun. The scores "
            "until then are those of the earlier code."
        )
    plan.warnings.extend(plan.notices)
    # A search that had finished is resumed either to extend it, or for the sake of its failures.
    ended = state.ended and not state.confirming and (state.ended.error or not extended)
    return replace(
        plan,
        retry="go on" if changed or ended else None,
        has_run=bool(state.runs),
        is_named=found is not None,
    )


def _mended_files(plan: Plan, state: SearchState) -> list[str]:
    """Those that have changed. Unless there was a failure to mend, the change is refused."""
    if plan.code is None:
        return []
    space_file = plan.space_file.name if plan.space_file else None
    changed = program.changed_files(plan.code, local_copy(plan.folder.code), space_file)
    error = state.ended and state.ended.error
    stopped = error and CodeChanged.SIGN not in error
    failed = any(trial.ending == "failed" for trial in state.trials.values())
    if changed and state.ranked() and not (stopped or failed):
        name = "The trainable" if changed[0] in (program.BY_VALUE, program.GLOBALS) else changed[0]
        raise InputError(
            f"{name} {CodeChanged.SIGN}, so new scores could not be compared with the old. Put it "
            f"back as it is in {plan.folder}/code/{changed[0]}, or start a new search. If the edit "
            "changes no score, or the program writes that file, delete the copy and resume again."
        )
    return changed


def _check_continuable(state: SearchState, folder: SearchFolder) -> None:
    instead = f"Start a new search; --restore {folder} carries a network's weights over."
    if (family := state.spec.code.family) and family.decays:
        reason = f"The learning rate of this search decays to zero at epoch {state.spec.stop}"
        raise InputError(f"{reason}, so --stop cannot be raised. {instead}")
    if state.winner and not state.winner.checkpoints:
        raise InputError("Without checkpoints, no trial can go on. Start a new search.")
    if not state.spec.checkpoint_at_end:
        raise InputError(
            f"With --checkpoint_at_end off, ended trials keep no state to go on from. {instead}"
        )


def extends(spec: SearchSpec, old: SearchSpec) -> bool:
    """Whether it allows work that the old one did not."""
    return any(getattr(spec, name) != getattr(old, name) for name in (*LIMITS, "params"))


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
        ending = "has failed" if status == "failed" else "was interrupted"
        fix = f"Finish it first:\n  {command('--resume', folder)}"
        raise InputError(f"{folder} {ending}, so its finalists are not known yet. {fix}")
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
    plan = plan_resume(folder, None, prefixed(flags), scratch)
    return replace(plan, shortlist=listed, warnings=plan.warnings + warnings)


def settle_shortlist(
    state: SearchState, top: int | None, seeds: int | None
) -> tuple[Shortlist, list[str]]:
    """A flag left out stays as it last was. Neither falls below a finished confirmation's."""
    last, finished = state.shortlist, state.confirmed and state.confirmed.shortlist
    top = top or (last.top if last else TOP)
    seeds = seeds or (last.seeds if last else SEEDS)
    sizes = {"top": top, "seeds": seeds}
    warnings = []
    for name, size in sizes.items():
        if size < (had := getattr(finished, name, 0)):
            sizes[name] = had
            warnings.append(f"--{name} stays at {had}: repeats that have been judged still count.")
    return shortlist(state, **sizes), warnings
