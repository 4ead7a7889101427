"""Translates the arguments of `Trainer.hyperparameter_search` into a search, through `Tuner`'s."""

import copy
import difflib
import hashlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import optuna
import torch
from ray import tune
from ray.tune.search.optuna import OptunaSearch
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainingArguments
from transformers import trainer_utils as hf

from tuneyard.api import search
from tuneyard.core.process import command
from tuneyard.core.usercode import live_config
from tuneyard.errors import InputError, did_you_mean
from tuneyard.launch.trainer import trial as trials
from tuneyard.launch.tuner.searchers import Define
from tuneyard.launch.tuner.translation import translate
from tuneyard.spec import hyperparameters
from tuneyard.spec.policy import Policy
from tuneyard.spec.resume import read_stored_space
from tuneyard.spec.space import SearchSpace, StoredSpace
from tuneyard.store.folder import SearchFolder, latest

_RENAMED = {"timeout": "time_budget_s", "n_jobs": "max_concurrent_trials", "study_name": "name"}
_REFUSED = {
    "storage load_if_exists": "The search folder stores all. Give output=DIR, and resume=True.",
    "checkpoint_config keep_checkpoints_num checkpoint_score_attr checkpoint_freq": (
        "Each evaluation is a checkpoint. keep=N says how many trials keep theirs."
    ),
    "pruner": "Leave it out: ASHA prunes, as grace_period= and reduction_factor= say.",
    "restore": "Load those weights in model_init.",
    "num_samples": "Give n_trials.",
}
_BATCH = {"per_device_train_batch_size", "gradient_accumulation_steps"}


def hyperparameter_search(
    trainer: Trainer,
    hp_space: Any = None,
    compute_objective: Callable[[dict[str, float]], Any] | None = None,
    n_trials: int = 20,
    direction: str | list[str] | None = None,
    backend: str | None = None,
    hp_name: Callable[[Any], str] | None = None,
    **flags: Any,
) -> Any:
    """Takes the place of `trainer.hyperparameter_search`. docs/trainer.md says how each is read.

    Args:
        **flags: The backend's arguments, and any of Tuneyard's search flags, such as `output=`.

    Returns:
        The `BestRun`, with the search's `Results` as its `run_summary`. For a list of directions,
        those of the Pareto front. None after a dry run.
    """
    _check_trainer(trainer)
    modes = _modes(trainer, direction, compute_objective)
    params, settings = _read_space(hp_space, backend)
    _check_names(trainer, settings)
    function = trials.TrainerFunction(
        trainer,
        None if trainer.model_init else trainer.model,
        params if callable(params) else None,
        compute_objective,
        Path.cwd(),
        _digests(trainer),
    )
    if callable(params):
        params = partial(_suggest, params, _asked_by_model(trainer, params))
    space = _translated(function, params, n_trials, modes, hp_name, flags)
    _choose_pruning(space, trainer, settings)
    if resume := flags.get("resume"):
        named = flags.get("output", space.flags.get("output")) if resume is True else resume
        folder = SearchFolder.find(named) if named else latest(space.name)
        space, flags["resume"] = _resumed(space, folder), str(folder.path)
    with _portable(trainer):
        results = search(space, **flags)
    if results.best is None:
        return None
    state = SearchFolder.find(results.folder).read_state()
    runs = []
    for one in state.front() if len(modes) > 1 else [state.trials[results.best.trial]]:
        scores = [one.best_metrics[name] for name in state.spec.objectives]
        config = trials.typed(trainer.args, live_config(one.config, space.objects))
        score = scores if isinstance(direction, list) else scores[0]
        runs.append(hf.BestRun(str(one.number), score, config, results))
    return runs if len(modes) > 1 else runs[0]


def _check_trainer(trainer: Any) -> None:
    if not isinstance(trainer, Trainer):
        raise InputError(f"Give the Trainer first, and not a {type(trainer).__name__}.")
    if trainer.train_dataset is None or trainer.eval_dataset is None:
        raise InputError(
            "Trials need both a train_dataset and an eval_dataset. Give the trainer both."
        )
    if trainer.args.world_size > 1 or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise InputError(
            "A trial is one process. Start the script with plain python, without DeepSpeed or "
            "FSDP: the trials then share the GPUs among them."
        )
    is_used = trainer.optimizer or trainer.lr_scheduler or trainer.is_model_parallel
    if is_used and not trainer.model_init:
        raise InputError(
            "Trials cannot start from a copy of this model: it has been trained, has an optimizer "
            "of your own, or lies on several devices. Give the trainer a model_init."
        )


def _modes(trainer: Any, direction: Any, compute_objective: Any) -> list[str]:
    if direction is None and trainer.compute_metrics and not compute_objective:
        raise InputError(
            "Trials rank by the sum of what compute_metrics returns. Is a higher one better? Give "
            'direction="maximize" or "minimize".'
        )
    directions = direction if isinstance(direction, list) else [direction or "minimize"]
    for one in directions:
        if one not in (valid := ("minimize", "maximize", "min", "max")):
            raise InputError(f'direction cannot be "{one}". {did_you_mean(str(one), valid)}')
    if len(directions) > 1 and not compute_objective:
        raise InputError(
            "Several directions need a compute_objective that returns a score for each."
        )
    return [one[:3] for one in directions]


def _random_trial(seed: int) -> optuna.Trial:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna.create_study(sampler=optuna.samplers.RandomSampler(seed)).ask()


def _read_space(hp_space: Any, backend: Any) -> tuple[Any, set[str]]:
    """Ray's dict or Optuna's function, and the names of the settings that it gives."""
    if backend not in (None, "optuna", "ray"):
        raise InputError(f'backend cannot be "{backend}". Give "optuna" or "ray", or leave it out.')
    usual = hf.default_hp_space_ray if backend == "ray" else hf.default_hp_space_optuna
    hp_space, names = hp_space or usual, set[str]()
    for seed in range(50):
        given = hp_space(trial := _random_trial(seed)) if callable(hp_space) else hp_space
        if not isinstance(given, Mapping):
            raise InputError(f"hp_space must return a dict of settings, and not {given!r}.")
        names |= given.keys()
        draws = hyperparameters.holds_draws(given) or len(hyperparameters.points(given)) > 1
        if draws or not callable(hp_space) or (backend == "ray" and not trial.params):
            return dict(given), names
    return hp_space, names


def _check_names(trainer: Any, names: set[str]) -> None:
    """Refuses a setting that would reach nothing."""
    args, model_init = trainer.args, trainer.model_init
    adapter = {} if model_init else trials.adapter_fields(trainer.model)
    if names & adapter.keys() and not trials.is_untrained_lora(trainer.model):
        raise InputError("Only a LoRA adapter that is untrained can be made anew. Use model_init.")
    for name in names & {*trials.OVERRIDDEN, "output_dir"}:
        raise InputError(f"{name} cannot be searched, since the search saves and logs by itself.")
    classes = type(trainer).__mro__[: type(trainer).__mro__.index(Trainer)]
    makers = [vars(one).get(name) for one in classes for name in ("__init__", "_prepare_dataset")]
    early = {name for one in filter(None, makers) for name in inspect.unwrap(one).__code__.co_names}
    for name in (names & early & vars(args).keys()) - TrainingArguments.__dataclass_fields__.keys():
        if not isinstance(vars(trainer).get(name), float):
            raise InputError(
                f"{type(trainer).__name__} used {name} as it was made, so a trial could not change "
                "it. Run one search for each value."
            )
    source, known = _source_if_it_reads_trial(model_init), [*vars(args), *adapter]
    for name in sorted(names.difference(known)):
        if not source or (name not in source and difflib.get_close_matches(name, known)):
            raise InputError(
                f'hp_space gives "{name}", which is no training argument, and no model_init(trial) '
                f"reads it. {did_you_mean(name, known)}"
            )


def _source_if_it_reads_trial(model_init: Any) -> str:
    if not (model_init and hf.number_of_arguments(model_init)):
        return ""
    with suppress(OSError, TypeError):
        source, trial = (
            inspect.getsource(model_init),
            next(iter(inspect.signature(model_init).parameters)),
        )
        return source if source.count(trial) > 1 else ""
    return "unknown"


def _asked_by_model(trainer: Any, hp_space: Any) -> dict[str, Any]:
    """The distributions that `model_init(trial)` suggests from. It is too slow to ask each time."""
    asked: dict[str, Any] = {}
    for seed in range(6 if _source_if_it_reads_trial(trainer.model_init) else 0):
        hp_space(trial := _random_trial(seed))
        before = set(trial.params)
        trainer.call_model_init(trial)
        for name in trial.distributions.keys() - before:
            if asked.setdefault(name, trial.distributions[name]) != trial.distributions[name]:
                raise InputError(f"The range of {name} varies. Suggest it in hp_space as well.")
        if not asked:
            break
    return dict(sorted(asked.items()))


def _suggest(hp_space: Any, asked_by_model: dict[str, Any], trial: Any) -> None:
    hp_space(trial)
    Define(asked_by_model, {})(trial)


def _translated(
    function: Any, params: Any, count: int, modes: list[str], hp_name: Any, flags: dict[str, Any]
) -> StoredSpace:
    """Takes the backend's arguments out of `flags`, which leaves Tuneyard's own."""
    trainer, args, notes = function.trainer, function.trainer.args, []
    function.__name__ = type(trainer).__name__
    if type(flags.get("pruner")) is optuna.pruners.NopPruner:
        flags["scheduler"], flags["pruner"] = tune.schedulers.FIFOScheduler(), None
    for names, fix in _REFUSED.items():
        for name in names.split():
            if flags.pop(name, None):
                raise InputError(f"{name}= is not supported. {fix}")
    for name in {"gc_after_trial", "catch"} & flags.keys():
        notes.append(f"{name}={flags.pop(name)} is not needed: trials end and fail by themselves.")
    for old in _RENAMED.keys() & flags.keys():
        flags[_RENAMED[old]] = None if (value := flags.pop(old)) == -1 else value
    if resources := flags.pop("resources_per_trial", None):
        tune.with_resources(function, resources)

    metrics = trials.objective_names(len(modes))
    goal = (
        {"metric": metrics, "mode": modes}
        if modes[1:]
        else {"metric": metrics[0], "mode": modes[0]}
    )
    sampler = None if isinstance(flags.get("sampler"), str) else flags.pop("sampler", None)
    if flags.get("search_alg") and (sampler or callable(params)):
        raise InputError("search_alg goes with Ray's kind of hp_space, and sampler with Optuna's.")
    is_grid = not callable(params) and hyperparameters.grids(SearchSpace(None, params))
    own = {} if sampler or is_grid or flags.get("search_alg") else {"sampler": "bayes"}
    if sampler or callable(params):
        define, params = (params, {}) if callable(params) else (None, params)
        flags["search_alg"] = OptunaSearch(define, sampler=sampler, **goal)
    if hp_name:
        flags["trial_name_creator"] = partial(_name, hp_name, bool(function.hp_space))
    if failures := {name: flags.pop(name) for name in {"max_failures", "fail_fast"} & flags.keys()}:
        flags["failure_config"] = tune.FailureConfig(**failures)

    def fields_of(kind: Any) -> dict[str, Any]:
        names = (kind.__dataclass_fields__.keys() & flags.keys()) - goal.keys()
        return {n: flags.pop(n) for n in names if not (n == "stop" and isinstance(flags[n], int))}

    tuning = tune.TuneConfig(num_samples=count, **goal, **fields_of(tune.TuneConfig))
    space = translate(
        function, params, tuning, tune.RunConfig(**fields_of(tune.RunConfig)), own | flags
    )
    if space.pbt or flags.get("schedule") == "pbt":
        raise InputError("PBT is not supported: a trainer's checkpoint holds its rate. Use ASHA.")
    kept = {"points", "searcher", "clock", "stop_at", "max_failures", "output_files", "experiment"}
    kept |= {"whole_results", *(() if own else ("repeats_configs",))}
    gives_up = "any" if space.policy.gives_up == "any" else "first"
    space.policy = Policy(
        **space.policy.model_dump(include=kept), gives_up=gives_up, shortest_stretch=0
    )
    space.observer.writes_logs = False
    space.defaults = {"rank": "best" if args.load_best_model_at_end else "last"}
    # As in transformers, a trial has all the GPUs under Optuna, and one under Ray.
    gpu = 0 if args.use_cpu else (args.n_gpu if function.hp_space and args.n_gpu > 1 else None)
    del space.flags["keep"]
    space.flags |= own | {"gpu": gpu, "seed": args.seed, "checkpoint_freq": 1}
    if not tuning.scheduler:
        del space.flags["schedule"]
    for name in ("report_to", "push_to_hub"):
        notes += [f"Trials do without {name}. The search logs them itself."] * bool(
            getattr(args, name)
        )
    space.warnings += notes
    return space


def _name(hp_name: Any, is_optuna: bool, view: Any) -> str:
    return hp_name(
        optuna.trial.FixedTrial(view.config, view.trial.number) if is_optuna else view.config
    )


def _choose_pruning(space: StoredSpace, trainer: Any, names: set[str]) -> None:
    """ASHA from a fifth of the way, if the same evaluation of any two trials can be compared."""
    if "schedule" in space.flags:
        return
    args, space.flags["schedule"] = trainer.args, "random"
    by_steps = args.eval_strategy == "steps"
    uneven = names & {
        "eval_strategy",
        "eval_steps",
        *(_BATCH if by_steps and args.eval_steps >= 1 else ()),
    }
    if args.eval_strategy == "no" or uneven:
        cause = (
            f"with {min(uneven)} searched, evaluations come at different times"
            if uneven
            else "the trainer evaluates only at the end"
        )
        space.warnings.append(f'No trial is pruned by default: {cause}. Try eval_strategy="epoch".')
        return
    rows = len(trainer.train_dataset) if hf.has_length(trainer.train_dataset) else math.inf
    per_epoch = rows / (args.train_batch_size * args.gradient_accumulation_steps)
    steps = args.max_steps if args.max_steps > 0 else per_epoch * args.num_train_epochs
    every = args.eval_steps * (steps if args.eval_steps < 1 else 1) if by_steps else per_epoch
    space.flags |= {"schedule": "asha", "grace_period": max(1, int(steps / every / 5))}


def _digests(trainer: Any) -> dict[str, str]:
    """Those of the trainer's data and settings."""
    sets = (
        trainer.eval_dataset
        if isinstance(trainer.eval_dataset, dict)
        else {"": trainer.eval_dataset}
    )
    found = {"train_dataset": _digest(trainer.train_dataset)}
    found["eval_dataset"] = repr({name: _digest(one) for name, one in sets.items()})
    configs = [getattr(trainer.model, name, None) for name in ("config", "active_peft_config")]
    found["model"] = _digest([one.to_dict() for one in configs if one and hasattr(one, "to_dict")])
    unused = {*trials.OVERRIDDEN, "output_dir", "run_name", "disable_tqdm", "hub_token"}
    return found | {n: repr(one) for n, one in trainer.args.to_dict().items() if n not in unused}


def _digest(rows: Any) -> str:
    if not isinstance(rows, datasets.Dataset):
        return datasets.fingerprint.Hasher.hash(rows)
    digest = hashlib.sha256()
    for table in rows.with_format("arrow").iter(1000):
        digest.update(table.combine_chunks().to_batches()[0].serialize())
    return digest.hexdigest()


def _resumed(space: StoredSpace, folder: SearchFolder) -> StoredSpace:
    """The space, with the searcher and the starting weights that the search began with."""
    spec = folder.read_spec()
    stored = read_stored_space(spec, folder) if spec.code.stored else None
    if stored is None or not isinstance(old := stored.trainable, trials.TrainerFunction):
        raise InputError(f"{folder} holds no search that hyperparameter_search began.")
    for name, digest in space.trainable.digests.items():
        if old.digests.get(name, digest) != digest:
            raise InputError(
                f"The trainer's {name} has changed since {folder} began, so old and new trials "
                "could not be compared. Start a new search, or go on with the search's own copy:"
                f"\n  {command('--resume', folder)}"
            )
    space.trainable.model = old.model  # A new head may have been drawn without a seed.
    vars(stored).update(vars(space) | {"observer": stored.observer, "policy": stored.policy})
    return stored


@contextmanager
def _portable(trainer: Any) -> Iterator[None]:
    """Takes from the trainer what cannot be pickled, and its model off the GPU, for a while.

    A copy would not do, since callbacks may refer to the trainer itself.
    """
    before, model, handler = dict(vars(trainer)), trainer.model, copy.copy(trainer.callback_handler)
    ours = ("transformers.integrations", "transformers.utils.notebook")
    handler.callbacks = [
        one
        for one in handler.callbacks
        if type(one) not in (PrinterCallback, ProgressCallback)
        and not type(one).__module__.startswith(ours)
    ]
    live = dict.fromkeys(["model", "optimizer", "lr_scheduler"])
    vars(handler).update(live, train_dataloader=None, eval_dataloader=None)
    vars(trainer).update(live, model_wrapped=None, accelerator=None, gather_function=None)
    vars(trainer).update(callback_handler=handler, _memory_tracker=hf.TrainerMemoryTracker(True))
    vars(trainer).pop("_eval_dataloaders", None)
    moves = trainer.place_model_on_device and not getattr(model, "is_quantized", False)
    try:
        if moves and trainer.args.device.type != "cpu":
            model.to("cpu")
            torch.accelerator.empty_cache()
        yield
    finally:
        vars(trainer).update(before)
        if moves:
            model.to(trainer.args.device)
