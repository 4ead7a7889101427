"""Makes the spec of a new search from its space, its flags, its data and any restored weights."""

import math
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from tuneyard.core import domains
from tuneyard.core.domains import Choice, Computed, Domain, Normal, Range, is_fixed
from tuneyard.core.extras import require
from tuneyard.core.family import Config, ModelFamily, Prepared
from tuneyard.core.flags import COSTS, Limit
from tuneyard.core.manifest import MANIFEST, read_manifest
from tuneyard.core.process import user_name
from tuneyard.core.registry import families
from tuneyard.core.s3 import local_copy, place
from tuneyard.core.usercode import imported_modules
from tuneyard.errors import InputError, about_flag, did_you_mean
from tuneyard.spec import hyperparameters
from tuneyard.spec.formats import unmarked
from tuneyard.spec.frames import with_files
from tuneyard.spec.request import Request
from tuneyard.spec.resolve import Setup, refuse_under_pbt
from tuneyard.spec.search_spec import Code, PbtSettings, SearchSpec, known_mode
from tuneyard.spec.space import FoundSpace, SearchSpace
from tuneyard.spec.tracking import tracking_uri, without_password


def new_setup(setup: Setup, scratch: Path) -> Setup:
    """Completes what `resolve` gave. The cheap checks come first, to answer a slip at once."""
    found, spec, given, flagged = setup.found, setup.spec, setup.given, setup.flagged
    space, family = found.space, found.family
    usual = hyperparameters.defaults(space, family, spec.params)
    uri = tracking_uri(spec.mlflow)
    spec = tracked(spec, given, uri)
    backends, on_gpu = (find_backends(found, spec.backend, gpu) for gpu in (False, True))
    weights, manifest = _find_start(spec.restore, spec.code) if spec.restore else (None, {})
    if weights and family:
        owned = family.left_to_models if space.model else ()
        shape = _shape_settings(manifest["config"], family, flagged, owned)
        spec = spec.changed(params=spec.params | shape)
    spec = fitted_to_schedule(found, spec, flagged)

    listed = [name for name in family.listable if name in spec.params] if family else []
    spec = spec.changed(data=spec.data | choices(listed, spec.params))
    located, files = with_files(spec, setup.frames, scratch)
    prepared = prepare_data(family, located, scratch, weights)
    if family and prepared:
        prepared = _with_own_metrics(space, family, prepared, scratch / "data")
        prepared = family.for_space(prepared, spec.params, own=space.model is not None)
        spec = _with_data(spec, family, prepared)
        usual = {name: default for name, (_, default, _) in prepared.ranges.items()} | usual
    elif space.metrics:
        raise InputError("Your own code reports its own metrics. Leave out metrics=.")
    spec = _with_evaluations(_with_ranking(spec, given, prepared), setup, prepared)
    portfolio = hyperparameters.portfolio(space, family, spec.params)
    if family:
        portfolio = family.ordered(portfolio, scratch / "data", spec.time_budget)
    first = portfolio[0] if portfolio else hyperparameters.default_point(spec.params, usual)
    takes_turns = spec.sampler in ("random", "bayes")  # The latter for one round.
    spec = spec.changed(
        id=uuid.uuid4().hex,
        owner=user_name(),
        backend=backends[0] if backends else spec.backend,
        default_point=first,
        portfolio=portfolio,
        has_functions=bool(space.define) or Computed() in spec.params.values(),
        crossed=_crossed(space, spec.params, flagged, listed) if takes_turns else [],
        warnings=spec.warnings + (_flattered_scores(manifest, spec) if weights else []),
        versions=library_versions(),
    )
    _refuse_unused(spec, family, given)
    setup = replace(setup, frame_files=files)
    return replace(
        setup, spec=spec, prepared=prepared, tracking_uri=uri, start=weights, gpu_backends=on_gpu
    )


def fitted_to_schedule(
    found: FoundSpace, spec: SearchSpec, flagged: Mapping[str, Domain]
) -> SearchSpec:
    """The spec with no range left in a grid, and with what PBT may change."""
    if spec.sampler == "grid":
        usual = hyperparameters.defaults(found.space, found.family, spec.params)
        spec = spec.changed(params=hyperparameters.as_grid(spec.params, usual, flagged))
    if spec.schedule != "pbt":
        return spec
    with about_flag("schedule"):
        return spec.changed(pbt=_pbt_settings(found, spec))


def _with_own_metrics(
    space: SearchSpace, family: ModelFamily, prepared: Prepared, data: Path
) -> Prepared:
    if prepared.needs_own_model and not space.model:
        raise InputError(
            "Arrays need a KerasModel of your own, as in examples/convolutional.py. If they are a "
            "table, save it as CSV or Parquet."
        )
    own = family.check_metrics(data, space.metrics) if space.metrics else []
    return replace(prepared, metrics=[*dict.fromkeys(prepared.metrics + own)])


def _with_data(spec: SearchSpec, family: ModelFamily, prepared: Prepared) -> SearchSpec:
    """The spec with the identity of its data, and the ranges that suit it unless some are set."""
    params = dict(spec.params)
    if not params.keys() & family.suited:
        for name, (low, default, high) in prepared.ranges.items():
            domain = Range(low=low, high=high, log=True)
            params.setdefault(name, Choice(values=[default]) if spec.sampler == "grid" else domain)
    return spec.changed(
        params=params,
        data=spec.data | prepared.settled,
        fingerprint=prepared.fingerprint,
        values_hash=prepared.values_hash,
        rows=prepared.rows,
        warnings=prepared.warnings,
    )


def _with_evaluations(spec: SearchSpec, setup: Setup, prepared: Prepared | None) -> SearchSpec:
    """The spec with how often it scores, and with a first rung that suits that."""
    by_ray = spec.policy.whole_results
    if spec.eval_every and by_ray:
        raise InputError("A Tuner counts each result as an epoch. Leave out eval_every.")
    if spec.eval_every is None:
        spec = spec.changed(eval_every=prepared.eval_every if prepared and not by_ray else 0)
    elif spec.eval_every and spec.evaluations == 1 and "eval_every" in setup.given.flags:
        setup.warnings.append(
            f"--eval_every {spec.eval_every} has no effect, since an epoch has only "
            f"{spec.rows['train_rows']:,} rows."
        )
    family, first = setup.family, spec.grace_period
    is_preset = setup.found.built_in or "grace_period" not in spec.model_fields_set
    if is_preset and "grace_period" not in setup.given.flags:
        return spec.changed(grace_period=spec.usual_first_rung or math.ceil(first))
    if first % 1 and spec.evaluations == 1:
        rows = spec.rows.get("train_rows") if family and family.first_rung else None
        raise InputError(
            f"--grace_period {first} ends inside an epoch, and these trials are scored only at an "
            "epoch's end. Give a whole number"
            + (f", or an --eval_every below the {rows:,} training rows." if rows else "."),
            "grace_period",
        )
    return spec


def _refuse_unused(spec: SearchSpec, family: ModelFamily | None, given: Request) -> None:
    for name in given.params.keys() - spec.in_use.keys():
        needs = domains.show_condition(spec.only_if[name]).removeprefix(",")
        raise InputError(f"--{name} counts{needs}, which holds in no trial. Leave it out.", name)
    for name in filter(given.flags.get, family.unused_flags(spec.params) if family else ()):
        message = f"--{name} has no effect on the models that are searched. Leave it out."
        raise InputError(message, name)
    refuse_under_pbt(spec)
    if spec.warm_start and spec.sampler != "bayes":
        message = f"--sampler {spec.sampler} cannot use --warm_start. Use --sampler bayes."
        raise InputError(message, "sampler")
    if spec.refit and (spec.pbt or spec.restore):
        other = "--schedule pbt" if spec.pbt else "--restore"
        message = f"--refit trains afresh, which would undo {other}. Leave out one of them."
        raise InputError(message, "refit")
    if (spec.refit or spec.ensemble > 1) and not spec.metric.startswith("val_"):
        message = "--ensemble and --refit go by validation rows. Rank by a val_ metric."
        raise InputError(message, "metric")


def tracked(spec: SearchSpec, given: Request, uri: str | None) -> SearchSpec:
    """The spec with MLflow's address."""
    if "register_as" in given.flags and not uri:
        message = "--register needs MLflow, which is off. Name a store with --mlflow."
        raise InputError(message, "register")
    return spec.changed(mlflow=without_password(uri) if uri else "off")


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
    family: ModelFamily | None, spec: SearchSpec, scratch: Path, restore: Path | None
) -> Prepared | None:
    if family is None:
        return None
    require(family.extra, f"The space {spec.space}")
    (scratch / "data").mkdir()
    return family.prepare(family.data_flags(**spec.data), spec.seed, scratch / "data", restore)


def library_versions() -> dict[str, str]:
    versions, names = {}, ["tuneyard", "ray", "optuna", "numpy", "pandas", "scikit-learn"]
    for family in families():
        for backend in family.backends or [None]:
            names += family.libraries(backend)
    for name in dict.fromkeys(names):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _crossed(
    space: SearchSpace, params: Mapping[str, Domain], flagged: Collection[str], listed: list[str]
) -> list[str]:
    """`listed` take turns as grids do. If there is nothing else, all are drawn as any lists are."""
    grids = listed + [n for n in hyperparameters.grids(space) if n not in (*flagged, *listed)]
    grids = [name for name in grids if isinstance(params[name], Choice)]
    drawn = any(not is_fixed(domain) for name, domain in params.items() if name not in grids)
    return grids if drawn or space.policy.repeats_configs else []


def _pbt_settings(found: FoundSpace, spec: SearchSpec) -> PbtSettings:
    space, family, params = found.space, found.family, spec.params
    if space.pbt:
        return space.pbt
    if family and not family.mutable:
        raise InputError(f"{family.name} models cannot train under PBT. Use --schedule asha.")
    if space.define:
        raise InputError("PBT cannot change the settings of a define-by-run space. Use a dict.")
    # In a user's own code, any whole number or listed value may be a size.
    real = [name for name, one in params.items() if isinstance(one, Range | Normal)]
    safe = family.mutable if family else [n for n in real if not getattr(params[n], "integer", 0)]
    deciding = {other for needs in spec.only_if.values() for other in needs}
    for name in space.mutate or ():
        hyperparameters.check_declared(name, params, "mutate")
        if name in deciding or (family and name in family.defaults and name not in safe):
            raise InputError(f"PBT cannot change {name}: weights or other settings depend on it.")
    names = space.mutate or [name for name in safe if name in params and name not in deciding]
    if not (mutations := {name: params[name] for name in names if not is_fixed(params[name])}):
        fix = f"several values of {', '.join(safe)}" if family else "a range of real numbers"
        raise InputError(f"PBT has nothing to change. Give it {fix}, or name mutate=[...].")
    return PbtSettings(mutations=mutations)


def _with_ranking(spec: SearchSpec, given: Request, prepared: Prepared | None) -> SearchSpec:
    """The spec with its objectives, and with the way of exporting that suits them."""
    of_model = (prepared.metrics, prepared.metric) if prepared else ()
    (metric, mode), *further = objectives(spec, *of_model).items()
    changes: dict[str, Any] = {"metric": metric, "mode": mode, "further_objectives": dict(further)}
    if further or spec.constraint:
        if given.flags.get("ensemble", 1) > 1:
            raise InputError(
                "An ensemble is larger and slower than the trials that were measured, so "
                "--ensemble cannot go with several objectives or --constraint. Leave it out.",
                "ensemble",
            )
        changes["ensemble"] = 1
    may_refit = "refit" not in spec.model_fields_set and not (spec.pbt or spec.restore)
    if prepared and prepared.wants_refit and may_refit:
        changes["refit"] = metric.startswith("val_")
    return spec.changed(**changes)


@about_flag("metric")
def objectives(spec: SearchSpec, reported: Collection[str] = (), usual: str = "") -> dict[str, Any]:
    """Each ranked metric's mode. A built-in model tells what is `reported`, and its `usual` one."""
    typed = spec.metric or usual
    if not typed:
        raise InputError("Name the metric to rank by: --metric, or metric= in the SearchSpace.")
    mode = spec.mode if "mode" in spec.model_fields_set else None
    # A metric's own name may hold a comma.
    whole = typed in reported if reported else (mode or known_mode(typed)) in ("min", "max")
    metrics = [typed] if whole else [name.strip() for name in typed.split(",")]
    limited = [Limit.parse(text).metric for text in spec.constraint]
    for name in metrics + limited:
        if reported and name not in (known := dict.fromkeys([*reported, *COSTS])):
            flag = "metric" if name in metrics else "constraint"
            raise InputError(f'There is no metric "{name}". {did_you_mean(name, known)}', flag)
    modes: list[Any] = mode.split(",") if mode else [*map(known_mode, metrics)]
    if len(modes) != len(metrics) or len(set(metrics)) < len(metrics):
        raise InputError(
            "Name each metric once, and give each one mode, as in --metric A,B --mode max,min."
        )
    if None in modes:
        fix = "min or --mode max" if len(modes) == 1 else "with one for each metric, as in max,min"
        unknown = metrics[modes.index(None)]
        raise InputError(f'Is a lower or a higher "{unknown}" better? Add --mode {fix}.', "mode")
    return dict(zip(metrics, modes, strict=True))


def _find_start(given: str, code: Code) -> tuple[Path, dict[str, Any]]:
    """The weights and their manifest: a search's or a checkpoint's best, or `CHECKPOINT/last`."""
    path = place(given)
    if not path.is_dir():
        raise InputError(f"--restore {given} is not a folder. Name a checkpoint or a search.")
    weights = next((path / part for part in ("best", "last") if (path / part).is_dir()), path)
    described = [folder / MANIFEST for folder in (weights, weights.parent)]
    file = next((file for file in described if file.is_file()), None)
    if file is None:
        # A plain Trainable can also start from a checkpoint that Ray Tune itself wrote.
        if not code.family and not (path / "spec.json").exists() and any(path.iterdir()):
            return local_copy(path), {}
        raise InputError(
            f"--restore {given} holds no weights. Name a search's best/ or a folder in its "
            "checkpoints/."
        )
    manifest = read_manifest(file, "Restore from another checkpoint.")
    kind = manifest["kind"]
    if kind != code.kind:
        raise InputError(f"--restore {given} holds a {kind} model; this space trains {code.kind}.")
    return local_copy(weights), manifest


def _flattered_scores(manifest: Mapping[str, Any], spec: SearchSpec) -> list[str]:
    """A warning if the weights may have been trained on rows that this search scores them on."""
    same_rows = spec.fingerprint and unmarked(manifest["fingerprint"]) == spec.fingerprint
    if same_rows and (theirs := manifest.get("held_out", {})) != spec.held_out:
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
    if not same_rows or manifest["seed"] == spec.seed or "val" in spec.data:
        return []
    return [
        "The restored weights were trained on another split of this data, so scores will be "
        f"too good. --seed {manifest['seed']} gives their split."
    ]


def _shape_settings(
    config: Config, family: ModelFamily, flagged: Mapping[str, Domain], owned: Collection[str]
) -> dict[str, Domain]:
    """The settings that the weights were made for. Those of a user's model may be among them."""
    fixed: dict[str, Domain] = {}
    for name in family.shape:
        value = config.get(name, family.defaults[name])
        fixed[name] = Choice(values=[value])
        if flagged.get(name, fixed[name]) != fixed[name]:
            raise InputError(
                f"--{name} {flagged[name]} conflicts with --restore, whose weights have "
                f"{name} {domains.show(value)}. Leave out --{name}."
            )
    built_in = {*family.defaults, *family.listable} - set(owned)
    for name in config.keys() - built_in - flagged.keys():
        fixed[name] = Choice(values=[config[name]])
    return fixed
