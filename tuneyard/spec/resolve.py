"""Which setting wins: a flag over the space, and the space over the defaults.

On a resume, the earlier spec takes the place of the defaults, and little of it may change.
Nothing here reads data or runs a user's code, so a form can ask after every keystroke.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tuneyard.core.credentials import masked
from tuneyard.core.domains import Choice, Computed, Domain, choice
from tuneyard.core.family import ModelFamily, Prepared
from tuneyard.core.flags import FILE_FLAGS, LIMITS, CommandFlags, RunFlags, SearchFlags, ruled_out
from tuneyard.errors import InputError
from tuneyard.spec import hyperparameters
from tuneyard.spec.request import Request, among, flag_groups, prefixed, sort_flags, spelt
from tuneyard.spec.search_spec import NO_LIMIT, SearchSpec
from tuneyard.spec.space import FoundSpace

_SAMPLED_TRIALS = 16
_PBT_DEFAULTS = {"sampler": "random", "trials": 8, "grace_period": 4}


@dataclass(frozen=True)
class Setup:
    """A checked spec, with what was learnt on the way. Nothing of the search exists yet."""

    spec: SearchSpec
    found: FoundSpace
    command: CommandFlags
    given: Request
    """What the flags alone set."""
    flagged: dict[str, Domain]
    """The hyperparameters whose values a flag has replaced."""
    frames: dict[str, Any] = field(default_factory=dict)
    """The DataFrames that were given, by the names that stand for them in the spec."""

    # `resolve` leaves these to `new_setup` and `resumed_setup`, which read the data.
    prepared: Prepared | None = None
    frame_files: list[Path] = field(default_factory=list)
    """What is to become the search's `frames/`. Empty if that needs no change."""
    tracking_uri: str | None = None
    """MLflow's address with its password, which the spec never holds. None if it is off."""
    start: Path | None = None
    """The weights of `--restore`, which a new search keeps a copy of."""
    gpu_backends: list[str] = field(default_factory=list)
    """For a new search: the first of these that can use the GPUs replaces the spec's backend."""
    warnings: list[str] = field(default_factory=list)

    @property
    def family(self) -> ModelFamily | None:
        return self.found.family

    @property
    def space_file(self) -> Path | None:
        return self.found.file


def resolve(found: FoundSpace, flags: Mapping[str, Any], old: SearchSpec | None = None) -> Setup:
    """The settings of a new search, or of the rest of an `old` one, before any data is read."""
    space = found.space
    params = old.params if old else hyperparameters.declared(space, found.family)
    given = sort_flags(flags, found.trainable, params)
    preset = sort_flags(prefixed(space.flags), found.trainable, params)
    if not (old or {"data", "dataset_name"} & {*preset.flags, *given.flags}):
        preset = sort_flags(prefixed(space.flags | space.sample), found.trainable, params)
    setup = _continued(found, preset, given, old) if old else _new(found, preset, given, params)
    _refuse_under_debug(preset.flags)
    _refuse_under_debug(given.flags)
    refuse_under_pbt(setup.spec)
    _refuse_credentials(setup.spec, old)
    return replace(setup, frames=preset.frames | given.frames)


def _refuse_credentials(spec: SearchSpec, old: SearchSpec | None) -> None:
    """What a search has stored already is let be, so that it can go on."""
    had = old.params if old else {}
    texts = [(name, str(one)) for name, one in spec.params.items() if had.get(name) != one]
    if spec.code.command and not old:
        texts.append(("command", " ".join(spec.code.command)))
    for name, text in texts:
        if masked(text) != text:
            raise InputError(
                f"{name} holds a credential, which the folder, the report and MLflow would show: "
                f"{masked(text)}. Have your code read it from the environment.",
                name,
            )


def _new(found: FoundSpace, preset: Request, given: Request, params: dict[str, Domain]) -> Setup:
    space, family, code = found.space, found.family, found.code
    listed = {name: one for name, one in preset.params.items() if name not in given.flags}
    flagged = hyperparameters.typed(listed | given.params, params, family)
    if family and space.model:
        for name in (flagged.keys() & family.left_to_models) - params.keys():
            raise InputError(f"--{name} has no effect on a model of your own. Leave it out.", name)
    lower = {**space.defaults, **preset.flags}
    if code.kind in ("function", "script"):
        lower.setdefault("stop", NO_LIMIT)
    if "metric" in lower and given.flags.get("metric", lower["metric"]) != lower["metric"]:
        lower.pop("mode", None)  # The space's mode belongs to the space's metric.
    flags = _with_schedule(lower, given.flags, params | flagged)
    spec = SearchSpec(
        **among(flags, SearchFlags, RunFlags),
        id="",
        space=found.name,
        code=code,
        params=params | flagged,
        only_if=hyperparameters.conditions(space, family, params | flagged),
        policy=space.policy,
        typed=_names(given, family, params),
        data=among(flags, family.data_flags) if family else {},
    )
    return Setup(spec, found, CommandFlags(**among(flags, CommandFlags)), given, flagged)


def _names(given: Request, family: ModelFamily | None, params: Collection[str]) -> list[str]:
    """What the spec remembers as typed."""
    stored = [group for group in flag_groups(family) if group is not CommandFlags]
    return [*spelt(among(given.flags, *stored), params), *given.params]


def _with_schedule(
    preset: dict[str, Any], given: dict[str, Any], params: Mapping[str, Domain]
) -> dict[str, Any]:
    """All the flags, with the schedule, the sampler and the number of trials in agreement."""
    if (preset | given).get("warm_start") and given.get("schedule") not in ("grid", "pbt"):
        given = {"sampler": "bayes"} | given
    flags = preset | given
    listed = all(isinstance(domain, Choice) for domain in params.values())
    sampled = given.get("sampler", "grid") != "grid"
    overruled = sampled and "schedule" not in given and preset.get("schedule") == "grid"
    if overruled or "schedule" not in flags:
        is_grid = listed and flags.get("sampler", "grid") == "grid"
        flags["schedule"] = "grid" if is_grid else "random"
    if flags["schedule"] == "pbt":
        # A space's own numbers count only if they were meant for PBT.
        meant = flags if preset.get("schedule") == "pbt" else given
        flags |= {name: meant.get(name, usual) for name, usual in _PBT_DEFAULTS.items()}
    elif flags["schedule"] == "grid":
        if sampled:
            raise InputError(
                f"--schedule grid runs every point, so it cannot use --sampler {given['sampler']}. "
                "Use --schedule random or asha.",
                "sampler",
            )
        flags["sampler"] = "grid"
    elif "sampler" not in flags:
        pruned_grid = flags["schedule"] == "asha" and listed and "trials" not in flags
        flags["sampler"] = "grid" if pruned_grid else "random"
    if flags["sampler"] != "grid":
        flags.setdefault("trials", _SAMPLED_TRIALS)
    elif "trials" not in given and "grid" in (given.get("schedule"), given.get("sampler")):
        flags["trials"] = None  # The space's number was meant for sampling.
    return flags


def _refuse_under_debug(flags: Mapping[str, Any]) -> None:
    for name in ruled_out(flags, "debug") if flags.get("debug") else ():
        raise InputError(
            f"--debug runs one trial at a time, in this process and on one device, so "
            f"--{name} {flags[name]} would have no effect. Leave out one of them.",
            name,
        )


def refuse_under_pbt(spec: SearchSpec) -> None:
    refused = {name: f"--{name}" for name in ruled_out(dict(spec), "pbt")}
    if spec.further_objectives:
        refused["metric"] = "several objectives"
    for name, what in refused.items() if spec.schedule == "pbt" else ():
        raise InputError(
            f"PBT ranks one population by one metric, so it cannot use {what}. Leave that "
            "out, or use --schedule asha.",
            name,
        )


def _continued(found: FoundSpace, preset: Request, given: Request, old: SearchSpec) -> Setup:
    family = found.family
    edits = Request() if found.built_in else _edits(found, preset, old)
    flags = edits.flags | given.flags
    flagged = hyperparameters.typed(given.params, old.params, family)
    data = among(flags, family.data_flags) if family else {}
    search = among(flags, SearchFlags)
    if search.get("backend") == "auto":
        del search["backend"]
    for name, value in (search | data).items():
        _check_change(old, name, value, family)
    changes = {
        **among(flags, RunFlags),
        **{name: search[name] for name in search.keys() & LIMITS},
        "params": _extended_params(old, edits.params | flagged, family),
        "data": old.data | {name: data[name] for name in data.keys() & {*FILE_FLAGS, "encoding"}},
        "typed": list(dict.fromkeys([*old.typed, *_names(given, family, old.params)])),
    }
    command = CommandFlags(**among(given.flags, CommandFlags))
    return Setup(old.changed(**changes), found, command, given, flagged)


def _edits(found: FoundSpace, preset: Request, old: SearchSpec) -> Request:
    """The user's space as it is now, less what flags or the sample overrode at the start."""
    space = found.space
    if hyperparameters.conditions(space, found.family, old.widest.params) != old.only_if:
        raise InputError("The space's only_if has changed. Put it back, or start a new search.")
    overridden = {*old.typed, *old.typed_flags, *space.sample}
    if overridden & {"schedule", "sampler"}:
        overridden |= {"schedule", "sampler", "trials"}
    if "metric" in overridden:
        overridden.add("mode")
    if old.further_objectives or old.constraint:
        overridden.add("ensemble")
    if old.warm_start:  # Its paths may be relative, and the search has what it needs of them.
        overridden |= {"warm_start", "schedule", "sampler"}
    params = {
        name: domain
        for name, domain in hyperparameters.declared(space, found.family).items()
        # A grid or --restore may have fixed what the space leaves open.
        if name not in (*overridden, *preset.params)
        and not old.restore
        and (old.sampler != "grid" or isinstance(domain, Choice | Computed))
    }
    flags = {name: value for name, value in preset.flags.items() if name not in overridden}
    return Request(flags, params)


def _conflict(name: str, given: Any, had: Any, fix: str = "") -> InputError:
    fix = fix or "Keep it as it was, or start a new search."
    return InputError(f"--{name} {given} conflicts with the search's {name}, {had}. {fix}", name)


def _check_change(old: SearchSpec, name: str, value: Any, family: ModelFamily | None) -> None:
    """Refuses a search flag or a data flag that would make the old search another one."""
    if family and name in family.data_flags.model_fields:
        had = getattr(family.data_flags(**old.data), name)
    else:
        had = old.flag(name)
    if value == had or (name in FILE_FLAGS and had):
        return  # A file may have moved, since its content is checked.
    if name == "encoding" and had is None:
        return  # It may be guessed otherwise than at the start. What it reads is checked.
    if name not in LIMITS:
        raise _conflict(name, value, had)
    if name == "trials" and old.pbt:
        raise _conflict(name, value, had, "PBT's population keeps its size. Raise --stop.")
    if had is None:
        raise _conflict(name, value, "the whole grid", "List more values to extend a grid.")
    if value < had:
        raise _conflict(name, value, had, "A search can only be extended.")


def _extended_params(
    old: SearchSpec, given: Mapping[str, Domain], family: ModelFamily | None
) -> dict[str, Domain]:
    params = dict(old.params)
    for name, domain in given.items():
        had = old.params.get(name)
        if domain == had:
            continue
        if had is None:
            raise InputError(f"The search does not set {name}. Start a new search to add it.")
        if not (isinstance(had, Choice) and isinstance(domain, Choice)):
            raise _conflict(name, domain, had)
        if any(value not in domain for value in had.values):
            raise _conflict(name, domain, had, "To extend it, list the old values and the new.")
        params[name] = choice(had.values + domain.values)
        shaped = old.restore and family and name in family.shape
        if shaped and params[name] != had:
            raise _conflict(name, domain, had, "The restored weights have that shape only.")
    return params
