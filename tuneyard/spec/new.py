"""Makes the spec of a new search from its space, its flags and its data."""

import uuid
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from tuneyard.core.domains import (
    Choice,
    Computed,
    Conditions,
    Domain,
    Normal,
    Range,
    is_fixed,
    show,
    show_condition,
)
from tuneyard.core.family import ModelFamily, Prepared
from tuneyard.core.flags import COSTS, CommandFlags, Limit
from tuneyard.core.manifest import MANIFEST, read_manifest
from tuneyard.core.s3 import local_copy, place
from tuneyard.core.usercode import imported_modules
from tuneyard.errors import InputError, did_you_mean
from tuneyard.spec import hyperparameters
from tuneyard.spec.request import Request, sort_flags
from tuneyard.spec.search_spec import NO_LIMIT, Code, PbtSettings, SearchSpec, known_mode
from tuneyard.spec.space import FoundSpace, SearchSpace
from tuneyard.spec.tracking import tracking_uri, without_password

_LIBRARIES = (
    *("tuneyard", "ray", "optuna", "numpy", "pandas", "scikit-learn"),
    *("tensorflow", "jax", "keras", "lightgbm", "torch", "transformers", "peft"),
)
SAMPLED_TRIALS = 16
_PBT_DEFAULTS = {"sampler": "random", "trials": 8, "grace_period": 4}


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A checked spec, with what was learnt on the way. Nothing of the search exists yet."""

    spec: SearchSpec
    found: FoundSpace | None
    """None if a resumed search can do without its space."""
    trainable: Any
    command: CommandFlags
    family: ModelFamily | None
    prepared: Prepared | None
    tracking_uri: str | None
    """MLflow's address with its password, which the spec never holds. None if it is off."""
    space_file: Path | None
    start_files: dict[Path, Path] = field(default_factory=dict)
    """The weights of `--restore`, by their path in the search's copy."""
    gpu_backends: list[str] = field(default_factory=list)
    """For a new search: the first of these that can use the GPUs replaces the spec's backend."""
    warnings: list[str] = field(default_factory=list)


def new_setup(
    found: FoundSpace, flags: Mapping[str, Any], scratch: Path, check: Callable[[CommandFlags], Any]
) -> Setup:
    """The cheap checks and the caller's `check` come first, so that a slip is answered at once."""
    space, trainable, family, code = found.space, found.trainable, found.family, found.code
    params = hyperparameters.declared(space, family)
    usual = hyperparameters.defaults(space, family, params)
    only_if = hyperparameters.conditions(space, family)
    given = sort_flags(flags, trainable, params)
    preset = sort_flags(space.flags, trainable, params)
    if not {"data", "dataset_name"} & {*preset.data, *given.data}:
        preset = sort_flags(space.flags | space.sample, trainable, params)
    typed = {name: one for name, one in preset.params.items() if name not in given.data}
    flagged = hyperparameters.typed(typed | given.params, params, family)
    owned = family.left_to_models if family and space.model else ()
    for name in (flagged.keys() & owned) - params.keys():
        raise InputError(f"--{name} has no effect on a model of your own. Leave it out.")
    params |= flagged

    check(command := CommandFlags(**preset.command | given.command))
    run = preset.run | given.run
    uri = tracking_uri(run.get("mlflow"))
    search = settle_schedule({**space.defaults, **preset.search}, given.search, params)
    if code.kind in ("function", "script"):
        search.setdefault("stop", NO_LIMIT)
    wanted = search.get("backend", "auto")
    backends, gpu_backends = (find_backends(found, wanted, gpu) for gpu in (False, True))
    if backends:
        search["backend"] = backends[0]
    start = find_start(search["restore"], code) if search.get("restore") else None
    if start and family:
        params |= shape_settings(start, family, flagged, owned)
    if search["sampler"] == "grid":
        params = hyperparameters.as_grid(params, usual, flagged)
    pbt = pbt_settings(found, params, only_if) if search["schedule"] == "pbt" else None

    data, seed = preset.data | given.data, search.get("seed", 0)
    listed = [name for name in family.listable if name in params] if family else []
    data |= choices(listed, params)
    prepared = prepare_data(family, data, seed, scratch, start.weights if start else None)
    chosen = family and params.keys() & family.suited
    for name, (low, default, high) in (prepared.ranges if prepared else {}).items():
        usual.setdefault(name, default)
        suited = Range(low=low, high=high, log=True)
        if not chosen:
            is_grid = search["sampler"] == "grid"
            params.setdefault(name, Choice(values=[default]) if is_grid else suited)

    if prepared and prepared.needs_own_model and not space.model:
        raise InputError(
            "Arrays need a KerasModel of your own, as in examples/convolutional.py. If they are a "
            "table, save it as CSV or Parquet."
        )
    if space.metrics:
        if not (family and prepared):
            raise InputError("Your own code reports its own metrics. Leave out metrics=.")
        own = family.check_metrics(scratch / "data", space.metrics)
        prepared = replace(prepared, metrics=[*dict.fromkeys(prepared.metrics + own)])
    search |= _ranking(preset.search, given.search, prepared)
    if search["further_objectives"] or search.get("constraint"):
        if given.search.get("ensemble", 1) > 1:
            raise InputError(
                "An ensemble is larger and slower than the trials that were measured, so "
                "--ensemble cannot go with several objectives or --constraint. Leave it out."
            )
        search["ensemble"] = 1
    if prepared and prepared.wants_refit and not (pbt or start):
        search.setdefault("refit", search["metric"].startswith("val_"))
    portfolio = hyperparameters.portfolio(space, family, params)
    takes_turns = search["sampler"] in ("random", "bayes")  # The latter for one round.
    run["mlflow"] = without_password(uri) if uri else "off"
    spec = SearchSpec(
        **search,
        **run,
        id=uuid.uuid4().hex,
        space=found.name,
        code=code,
        params=params,
        only_if=only_if,
        has_functions=bool(space.define) or Computed() in params.values(),
        crossed=_crossed(space, params, flagged, listed) if takes_turns else [],
        pbt=pbt,
        policy=space.policy,
        default_point=portfolio[0] if portfolio else hyperparameters.default_point(params, usual),
        portfolio=portfolio,
        typed=given.names,
        data=data | (prepared.settled if prepared else {}),
        fingerprint=prepared.fingerprint if prepared else None,
        rows=prepared.rows if prepared else {},
        versions=library_versions(),
    )
    _refuse_unused(spec, family, given)
    warnings = [*(prepared.warnings if prepared else []), *(start.warnings(spec) if start else [])]
    return Setup(
        spec=spec.model_copy(update={"warnings": warnings}),
        found=found,
        trainable=trainable,
        command=command,
        family=family,
        prepared=prepared,
        tracking_uri=uri,
        space_file=found.file,
        start_files=start.files() if start else {},
        gpu_backends=gpu_backends,
    )


def _refuse_unused(spec: SearchSpec, family: ModelFamily | None, given: Request) -> None:
    for name in given.params.keys() - spec.in_use.keys():
        needs = show_condition(spec.only_if[name]).removeprefix(",")
        raise InputError(f"--{name} counts{needs}, which holds in no trial. Leave it out.")
    for name in filter(
        (given.search | given.run).get, family.unused_flags(spec.params) if family else ()
    ):
        raise InputError(f"--{name} has no effect on the models that are searched. Leave it out.")
    refuse_conflicts(spec, given)
    if spec.warm_start and spec.sampler != "bayes":
        raise InputError(f"--sampler {spec.sampler} cannot use --warm_start. Use --sampler bayes.")
    if spec.refit and (spec.pbt or spec.restore):
        other = "--schedule pbt" if spec.pbt else "--restore"
        raise InputError(f"--refit trains afresh, which would undo {other}. Leave out one of them.")
    if (spec.refit or spec.ensemble > 1) and not spec.metric.startswith("val_"):
        raise InputError("--ensemble and --refit go by validation rows. Rank by a val_ metric.")


def refuse_conflicts(spec: SearchSpec, given: Request) -> None:
    """Among the flags that a resume may set too."""
    if "register_as" in given.run and spec.mlflow == "off":
        raise InputError("--register needs MLflow, which is off. Name a store with --mlflow.")
    names = [f"--{n}" for n in ("constraint", "warm_start", "plateau") if getattr(spec, n)]
    names += ["several objectives"] * bool(spec.further_objectives)
    if spec.pbt and names:
        raise InputError(
            f"PBT ranks one population by one metric, so it cannot use {names[0]}. Leave that "
            "out, or use --schedule asha."
        )


def find_backends(found: FoundSpace, wanted: str, gpu: bool) -> list[str]:
    """What `--backend wanted` may mean, best first. Empty if the model has no choice."""
    if found.family is None:
        return []
    return found.family.rank_backends(wanted, found.space.model, imported_modules(found.file), gpu)


def choices(names: Collection[str], params: Mapping[str, Domain]) -> dict[str, Any]:
    """The data flag that holds the values of these hyperparameters, if there are any."""
    values = {}
    for name in names:
        if not isinstance(domain := params[name], Choice):
            raise InputError(f"Data is prepared for each {name}, so list its values: tune.choice.")
        values[name] = domain.values
    return {"choices": values} if values else {}


def prepare_data(
    family: ModelFamily | None, data: dict[str, Any], seed: int, scratch: Path, restore: Path | None
) -> Prepared | None:
    if family is None:
        return None
    (scratch / "data").mkdir()
    return family.prepare(family.data_flags(**data), seed, scratch / "data", restore)


def library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions


def settle_schedule(
    preset: dict[str, Any], given: dict[str, Any], params: Mapping[str, Domain]
) -> dict[str, Any]:
    """The search flags, with the schedule, the sampler and the number of trials in agreement."""
    if (preset | given).get("warm_start") and given.get("schedule") not in ("grid", "pbt"):
        given = {"sampler": "bayes"} | given
    search = preset | given
    listed = all(isinstance(domain, Choice) for domain in params.values())
    sampled = given.get("sampler", "grid") != "grid"
    if "schedule" not in search or (
        sampled and "schedule" not in given and search["schedule"] == "grid"
    ):
        search["schedule"] = (
            "grid" if listed and search.get("sampler", "grid") == "grid" else "random"
        )
    if search["schedule"] == "pbt":
        # A space's own numbers count only if they were meant for PBT.
        meant = search if preset.get("schedule") == "pbt" else given
        search |= {name: meant.get(name, usual) for name, usual in _PBT_DEFAULTS.items()}
    elif search["schedule"] == "grid":
        if sampled:
            raise InputError(
                f"--schedule grid runs every point, so it cannot use --sampler {given['sampler']}. "
                "Use --schedule random or asha."
            )
        search["sampler"] = "grid"
    elif "sampler" not in search:
        pruned_grid = search["schedule"] == "asha" and listed and "trials" not in search
        search["sampler"] = "grid" if pruned_grid else "random"
    if search["sampler"] != "grid":
        search.setdefault("trials", SAMPLED_TRIALS)
    elif "trials" not in given and "grid" in (given.get("schedule"), given.get("sampler")):
        search["trials"] = None  # The space's number was meant for sampling.
    return search


def _crossed(
    space: SearchSpace, params: Mapping[str, Domain], flagged: Collection[str], listed: list[str]
) -> list[str]:
    """`listed` take turns as grids do. If there is nothing else, all are drawn as any lists are."""
    grids = listed + [n for n in hyperparameters.grids(space) if n not in (*flagged, *listed)]
    grids = [name for name in grids if isinstance(params[name], Choice)]
    drawn = any(not is_fixed(domain) for name, domain in params.items() if name not in grids)
    return grids if drawn or space.policy.repeats_configs else []


def pbt_settings(
    found: FoundSpace, params: Mapping[str, Domain], only_if: Conditions
) -> PbtSettings:
    space, family = found.space, found.family
    if space.pbt:
        return space.pbt
    if family and not family.mutable:
        raise InputError(f"{family.name} models cannot train under PBT. Use --schedule asha.")
    if space.define:
        raise InputError("PBT cannot change the settings of a define-by-run space. Use a dict.")
    # In a user's own code, any whole number or listed value may be a size.
    real = [name for name, one in params.items() if isinstance(one, Range | Normal)]
    safe = family.mutable if family else [n for n in real if not getattr(params[n], "integer", 0)]
    deciding = {other for needs in only_if.values() for other in needs}
    for name in space.mutate or ():
        if name not in params:
            hint = did_you_mean(name, params)
            raise InputError(f'mutate has "{name}", which params lacks. {hint}')
        if name in deciding or (family and name in family.defaults and name not in safe):
            raise InputError(f"PBT cannot change {name}: weights or other settings depend on it.")
    names = space.mutate or [name for name in safe if name in params and name not in deciding]
    if not (mutations := {name: params[name] for name in names if not is_fixed(params[name])}):
        fix = f"several values of {', '.join(safe)}" if family else "a range of real numbers"
        raise InputError(f"PBT has nothing to change. Give it {fix}, or name mutate=[...].")
    return PbtSettings(mutations=mutations)


def _ranking(
    preset: dict[str, Any], given: dict[str, Any], prepared: Prepared | None
) -> dict[str, Any]:
    typed = given.get("metric") or preset.get("metric") or (prepared and prepared.metric)
    if not typed:
        raise InputError("Name the metric to rank by: --metric, or metric= in the SearchSpace.")
    # The space's mode belongs to the space's metric.
    inherited = preset.get("mode") if preset.get("metric", typed) == typed else None
    mode = given.get("mode") or inherited
    # A metric's own name may hold a comma.
    whole = typed in prepared.metrics if prepared else (mode or known_mode(typed)) in ("min", "max")
    metrics = [typed] if whole else [name.strip() for name in typed.split(",")]
    limited = [Limit.parse(text).metric for text in (preset | given).get("constraint", ())]
    for name in metrics + limited:
        if prepared and name not in (known := [*prepared.metrics, *COSTS]):
            raise InputError(f'There is no metric "{name}". {did_you_mean(name, known)}')
    modes = mode.split(",") if mode else [*map(known_mode, metrics)]
    if len(modes) != len(metrics) or len(set(metrics)) < len(metrics):
        raise InputError(
            "Name each metric once, and give each one mode, as in --metric A,B --mode max,min."
        )
    if None in modes:
        fix = "min or --mode max" if len(modes) == 1 else "with one for each metric, as in max,min"
        raise InputError(
            f'Is a lower or a higher "{metrics[modes.index(None)]}" better? Add --mode {fix}.'
        )
    further = dict(zip(metrics[1:], modes[1:], strict=True))
    return {"metric": metrics[0], "mode": modes[0], "further_objectives": further}


@dataclass(frozen=True)
class Start:
    """What `--restore` takes from a checkpoint."""

    weights: Path
    manifest: dict[str, Any]

    def files(self) -> dict[Path, Path]:
        found = (path for path in self.weights.rglob("*") if path.is_file())
        return {path.relative_to(self.weights): path for path in found}

    def warnings(self, spec: SearchSpec) -> list[str]:
        same_rows = spec.fingerprint and self.manifest["fingerprint"] == spec.fingerprint
        if same_rows and (theirs := self.manifest.get("held_out", {})) != spec.held_out:
            ours = spec.held_out
            flags = ", ".join(f"--{n}" for n in theirs | ours if theirs.get(n) != ours.get(n))
            return [
                f"The two searches differ in {flags}. The restored weights "
                f"{'were' if theirs.get('refit') else 'may have been'} trained on this one's "
                "validation or test rows, which would flatter its scores."
            ]
        if spec.fingerprint and not (same_rows or "val" in spec.data):
            return [
                "The restored weights were trained on other data or another split. Any of its rows "
                "that now validate or test flatter the scores; --val and --test can name new ones."
            ]
        if not same_rows or self.manifest["seed"] == spec.seed or "val" in spec.data:
            return []
        return [
            "The restored weights were trained on another split of this data, so scores will be "
            f"too good. --seed {self.manifest['seed']} gives their split."
        ]


def find_start(given: str, code: Code) -> Start:
    """A search or a checkpoint stands for its best weights; `CHECKPOINT/last` for the last."""
    path = place(given)
    if not path.is_dir():
        raise InputError(f"--restore {given} is not a folder. Name a checkpoint or a search.")
    weights = next((path / part for part in ("best", "last") if (path / part).is_dir()), path)
    described = [folder / MANIFEST for folder in (weights, weights.parent)]
    file = next((file for file in described if file.is_file()), None)
    if file is None:
        # A plain Trainable can also start from a checkpoint that Ray Tune itself wrote.
        if not code.family and not (path / "spec.json").exists() and any(path.iterdir()):
            return Start(local_copy(path), {})
        raise InputError(
            f"--restore {given} holds no weights. Name a search's best/ or a folder in its "
            "checkpoints/."
        )
    manifest = read_manifest(file, "Restore from another checkpoint.")
    kind = manifest["kind"]
    if kind != code.kind:
        raise InputError(f"--restore {given} holds a {kind} model; this space trains {code.kind}.")
    return Start(local_copy(weights), manifest)


def shape_settings(
    start: Start, family: ModelFamily, flagged: Mapping[str, Domain], owned: Collection[str]
) -> dict[str, Domain]:
    """The settings that the weights were made for. Those of a user's model may be among them."""
    config = start.manifest["config"]
    fixed: dict[str, Domain] = {}
    for name in family.shape:
        value = config.get(name, family.defaults[name])
        fixed[name] = Choice(values=[value])
        if flagged.get(name, fixed[name]) != fixed[name]:
            raise InputError(
                f"--{name} {flagged[name]} conflicts with --restore, whose weights have "
                f"{name} {show(value)}. Leave out --{name}."
            )
    built_in = {*family.defaults, *family.listable} - set(owned)
    for name in config.keys() - built_in - flagged.keys():
        fixed[name] = Choice(values=[config[name]])
    return fixed
