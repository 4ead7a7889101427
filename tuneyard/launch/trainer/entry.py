"""Translates the arguments of `Trainer.hyperparameter_search` into a search, through `Tuner`'s."""

import copy
import difflib
import hashlib
import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import optuna
import torch
from ray import tune
from ray.tune.search.optuna import OptunaSearch
from transformers import Trainer, TrainingArguments
from transformers import trainer_utils as hf

from tuneyard.api import search
from tuneyard.core.process import command
from tuneyard.core.usercode import live_config
from tuneyard.engine.pickling import classes_restored
from tuneyard.errors import InputError, did_you_mean
from tuneyard.launch.trainer import trial as trials
from tuneyard.launch.tuner.searchers import Define
from tuneyard.launch.tuner.translation import translate
from tuneyard.spec import hyperparameters
from tuneyard.spec.policy import Policy
from tuneyard.spec.resume import read_stored_space
from tuneyard.spec.space import StoredSpace
from tuneyard.store.folder import SearchFolder, latest

_RENAMED = {"timeout": "time_budget_s", "n_jobs": "max_concurrent_trials", "study_name": "name"}
_REFUSED = {
    "storage": "The search folder stores all. Give output=DIR, and resume=True.",
    "restore": "Load those weights in model_init.",
    "num_samples": "Give n_trials.",
}
_REPLACED = {
    "pruner": "ASHA does any pruning, as grace_period= and reduction_factor= say.",
    "checkpoint_config keep_checkpoints_num checkpoint_score_attr checkpoint_freq": (
        "each evaluation is a checkpoint, and keep=N says how many trials keep theirs."
    ),
    "gc_after_trial catch raise_on_failed_trial": "a trial ends by itself, and the search goes on.",
}
"""The backends' arguments for what a search does in its own way. The plan says so."""
_FROM_RAYS_POLICY = {
    *("points", "searcher", "clock", "stop_at", "whole_results"),
    *("max_failures", "output_files", "experiment"),
}


def search_trainer(
    trainer: Trainer,
    hp_space: Any,
    compute_objective: Callable[[dict[str, float]], Any] | None,
    n_trials: int,
    direction: str | list[str] | None,
    backend: str | None,
    hp_name: Callable[[Any], str] | None,
    flags: dict[str, Any],
) -> Any:
    """Does the work of `hyperparameter_search`, once its libraries are known to be installed."""
    _check_trainer(trainer)
    goal = _goal(trainer, direction, compute_objective, flags)
    params, names = _read_space(hp_space, backend)
    _check_names(trainer, names)
    define = params if callable(params) else None
    model = None if trainer.model_init else trainer.model
    function = trials.TrainerFunction(
        trainer, model, define, compute_objective, goal["metric"], Path.cwd(), _digests(trainer)
    )
    if define:
        params = _with_models_suggestions(trainer, define)
    if hp_name:
        flags["trial_name_creator"] = lambda view: hp_name(
            optuna.trial.FixedTrial(view.config, view.trial.number) if define else view.config
        )
    space = _translated(function, params, n_trials, goal, flags)
    _fit_to_trainer(space, trainer, names, flags.get("schedule"))
    callbacks = trainer.callback_handler.callbacks
    if resume := flags.get("resume"):
        named = flags.get("output", space.flags.get("output")) if resume is True else resume
        folder = SearchFolder.find(named) if named else latest(space.name)
        with classes_restored(trainer, *callbacks):
            space, flags["resume"] = _resumed(space, folder), str(folder.path)
        flags.setdefault("trials", folder.read_spec().trials and space.flags["trials"])
    with classes_restored(trainer, *callbacks), _picklable(trainer):
        results = search(space, **flags)
    if flags.get("dry_run"):
        return None
    state = SearchFolder.find(results.folder).read_state()

    def best_run(trial: Any) -> hf.BestRun:
        scores = [trial.best_metrics[name] for name in state.spec.objectives]
        settings = trials.with_whole_numbers(trainer.args, live_config(trial.config, space.objects))
        return hf.BestRun(str(trial.number), scores if scores[1:] else scores[0], settings, results)

    if state.spec.further_objectives:
        return [*map(best_run, state.front())]
    return state.winner and best_run(state.winner)


def _check_trainer(trainer: Any) -> None:
    if not isinstance(trainer, Trainer):
        raise InputError(f"Give the Trainer first, and not a {type(trainer).__name__}.")
    if trainer.train_dataset is None or trainer.eval_dataset is None:
        raise InputError("Give the trainer both a train_dataset and an eval_dataset.")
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


def _goal(trainer: Any, direction: Any, objective: Any, flags: dict[str, Any]) -> dict[str, Any]:
    """The search's metric and mode. It takes those of Ray's backend out of `flags`."""
    metric, mode = flags.pop("metric", "objective"), flags.pop("mode", None)
    if not (direction or mode) and trainer.compute_metrics and not objective:
        raise InputError('Is a higher score better? Give direction="maximize" or "minimize".')
    given = direction if isinstance(direction, list) else [direction or mode or "minimize"]
    for one in given:
        if one not in (valid := ("minimize", "maximize", "min", "max")):
            raise InputError(f'direction cannot be "{one}". {did_you_mean(str(one), valid)}')
    modes = [one[:3] for one in given]
    if (mode and [mode] != modes) or (objective and metric != "objective"):
        raise InputError("metric= and mode= contradict compute_objective or direction. Omit them.")
    if len(modes) == 1:
        return {"metric": metric, "mode": modes[0]}
    if not objective:
        raise InputError("Several directions need a compute_objective that returns as many scores.")
    further = [f"objective_{at}" for at in range(2, len(modes) + 1)]
    return {"metric": ["objective", *further], "mode": modes}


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
    # A subclass may use its own arguments as it is made. A trial can replace only a float it kept.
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
    """The source of `model_init`, or nothing if it makes no use of a trial."""
    if not (model_init and hf.number_of_arguments(model_init)):
        return ""
    try:
        source = inspect.getsource(model_init)
    except (OSError, TypeError):
        return "unknown"
    trial, *_ = inspect.signature(model_init).parameters
    return source if re.findall(r"\w+", source).count(trial) > 1 else ""


def _with_models_suggestions(trainer: Any, hp_space: Any) -> Callable[[Any], None]:
    """The space, with what `model_init(trial)` suggests. That is too slow to call for each draw."""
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

    def suggest(trial: Any) -> None:  # With nothing returned, a config is Optuna's `params`.
        hp_space(trial)
        Define(dict(sorted(asked.items())), {})(trial)

    return suggest


def _translated(
    function: Any, params: Any, count: int, goal: dict[str, Any], flags: dict[str, Any]
) -> StoredSpace:
    """The space as `Tuner` would make it. Only Tuneyard's own flags are left in `flags`."""
    if type(flags.get("pruner")) is optuna.pruners.NopPruner:
        flags |= {"schedule": "random", "pruner": None}
    for name in filter(lambda name: flags.pop(name, None), _REFUSED):
        raise InputError(f"{name}= is not supported. {_REFUSED[name]}")
    notes = [
        f"{name}= is not used: {reason}"
        for names, reason in _REPLACED.items()
        for name in names.split()
        if flags.pop(name, None) is not None
    ]
    for old in _RENAMED.keys() & flags.keys():
        flags[_RENAMED[old]] = None if (value := flags.pop(old)) == -1 else value
    function.__name__ = type(function.trainer).__name__
    if resources := flags.pop("resources_per_trial", None):
        tune.with_resources(function, resources)

    define, params = (params, {}) if callable(params) else (None, params)
    sampler = None if isinstance(flags.get("sampler"), str) else flags.pop("sampler", None)
    if flags.get("search_alg") and (sampler or define):
        raise InputError("search_alg goes with Ray's kind of hp_space, and sampler with Optuna's.")
    backend_draws = sampler or flags.get("search_alg") or len(hyperparameters.points(params)) > 1
    own_sampler = {} if backend_draws else {"sampler": "bayes"}
    if sampler or define:
        flags["search_alg"] = OptunaSearch(define, sampler=sampler, **goal)

    def from_flags(kind: Any, **more: Any) -> Any:
        names = kind.__dataclass_fields__.keys() & flags.keys()
        names -= {"stop"} if isinstance(flags.get("stop"), int) else set()
        return kind(**more | {name: flags.pop(name) for name in names})

    tuning = from_flags(tune.TuneConfig, num_samples=count, **goal)
    running = from_flags(tune.RunConfig, failure_config=from_flags(tune.FailureConfig))
    space = translate(function, params, tuning, running, own_sampler | flags)
    if space.pbt or flags.get("schedule") == "pbt":
        raise InputError("PBT is not supported: a trainer's checkpoint holds its rate. Use ASHA.")
    # What no argument has set is as in any search, and not as in Ray.
    space.policy = Policy(
        **space.policy.model_dump(include=_FROM_RAYS_POLICY),
        repeats_configs=bool(backend_draws),
        gives_up="any" if running.failure_config.fail_fast else "first",
    )
    for name in ("keep", *(() if tuning.scheduler else ["schedule"])):
        del space.flags[name]
    space.flags |= own_sampler
    space.observer.writes_logs = False
    space.warnings += notes
    return space


def _fit_to_trainer(space: StoredSpace, trainer: Any, names: set[str], schedule: Any) -> None:
    """Sets the defaults that follow from the training arguments, and from which are searched."""
    args, warn = trainer.args, space.warnings.append
    space.defaults = {"rank": "best" if args.load_best_model_at_end else "last"}
    # As in transformers, a trial has all the GPUs under Optuna, and one under Ray.
    gpus = args.n_gpu if space.trainable.hp_space and args.n_gpu > 1 else None
    space.flags |= {"gpu": 0 if args.use_cpu else gpus, "seed": args.seed, "checkpoint_freq": 1}
    for one in filter(_is_integration, trainer.callback_handler.callbacks):
        warn(f"Trials do without report_to's {type(one).__name__}. The search logs them itself.")
    if args.push_to_hub:
        warn("Trials do without push_to_hub. The winner is in best/, to be pushed from there.")
    if by_steps := args.eval_strategy == "steps":
        warn("The trainer evaluates by steps, so what is called an epoch here is one evaluation.")
    if "schedule" in space.flags or schedule not in (None, "asha"):
        return
    rows = len(trainer.train_dataset) if hf.has_length(trainer.train_dataset) else math.inf
    per_epoch = rows / (args.train_batch_size * args.gradient_accumulation_steps)
    steps = args.max_steps if args.max_steps > 0 else per_epoch * args.num_train_epochs
    every = args.eval_steps * (steps if args.eval_steps < 1 else 1) if by_steps else per_epoch
    space.flags |= {"schedule": "asha", "grace_period": max(1, int(steps / every / 5))}
    # Searching one of these would put the trials' evaluations at different points of training.
    uneven = {"eval_strategy", "eval_steps"}
    if by_steps and args.eval_steps >= 1:
        uneven |= {"per_device_train_batch_size", "gradient_accumulation_steps"}
    if not schedule and (args.eval_strategy == "no" or names & uneven):
        space.flags["schedule"] = "random"
        warn(
            "No trial is pruned, since the trials have no evaluations at the same points of their "
            'training. With eval_strategy="epoch" they would.'
        )


def _is_integration(callback: Any) -> bool:
    return type(callback).__module__.startswith("transformers.integrations")


def _digests(trainer: Any) -> dict[str, str]:
    """A digest of each of the trainer's data sets and settings, for a resume to compare."""
    sets = trainer.eval_dataset
    configs = [getattr(trainer.model, name, None) for name in ("config", "active_peft_config")]
    collating = getattr(trainer.data_collator, "__dict__", {}).items()
    unused = {*trials.OVERRIDDEN, "output_dir", "run_name", "disable_tqdm"}
    return {
        "train_dataset": _digest(trainer.train_dataset),
        "eval_dataset": str([*map(_digest, sets.values() if isinstance(sets, dict) else [sets])]),
        "model": _digest([one.to_dict() for one in configs if one and hasattr(one, "to_dict")]),
        "data_collator": str([pair for pair in collating if isinstance(pair[1], int | float)]),
    } | {name: repr(one) for name, one in trainer.args.to_dict().items() if name not in unused}


def _digest(rows: Any) -> str:
    if isinstance(rows, datasets.IterableDataset):
        rows = [*rows.take(100)]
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
def _picklable(trainer: Any) -> Iterator[None]:
    """Takes from the trainer what cannot be pickled, and its model off the GPU, for a while.

    A copy would not do, since callbacks may refer to the trainer itself.
    """
    before, model, handler = dict(vars(trainer)), trainer.model, copy.copy(trainer.callback_handler)
    printers = ("PrinterCallback", "ProgressCallback", "NotebookProgressCallback")
    quiet = (one for one in handler.callbacks if type(one).__name__ not in printers)
    handler.callbacks = [one for one in quiet if not _is_integration(one)]
    trainer.args = copy.copy(trainer.args)
    vars(trainer.args).update(trials.OVERRIDDEN)
    live = dict.fromkeys(["model", "optimizer", "lr_scheduler"])
    vars(handler).update(live, train_dataloader=None, eval_dataloader=None)
    vars(trainer).update(live, model_wrapped=None, accelerator=None, gather_function=None)
    vars(trainer).update(callback_handler=handler, _memory_tracker=hf.TrainerMemoryTracker(True))
    vars(trainer).pop("_eval_dataloaders", None)
    moves = trainer.place_model_on_device and not getattr(model, "is_quantized", False)
    try:
        if moves:
            model.to("cpu")
        torch.cuda.empty_cache()
        yield
    finally:
        vars(trainer).update(before)
        if moves:
            model.to(trainer.args.device)
