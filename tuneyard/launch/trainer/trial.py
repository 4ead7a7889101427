"""One trial of a Hugging Face `Trainer`, as a training function that reports each evaluation.

Search folders hold these classes as pickles, so they cannot move without a migration.
"""

import dataclasses
import gc
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import optuna
import torch
from ray import tune
from safetensors import safe_open
from transformers import PrinterCallback, TrainerCallback, set_seed
from transformers.trainer_pt_utils import LabelSmoother
from transformers.trainer_utils import default_compute_objective

from tuneyard.core.scratch import passing_folder
from tuneyard.engine.adapters import random_state, set_random_state
from tuneyard.engine.function_adapter import RESUME_STATE, trial_context

OVERRIDDEN = {
    "save_strategy": "no",
    "save_only_model": False,
    "save_total_limit": None,
    "load_best_model_at_end": False,
    "ignore_data_skip": False,
    "restore_callback_states_from_checkpoint": True,
    "push_to_hub": False,
    "hub_token": None,
    "report_to": "none",
}
"""The training arguments of every trial. The search saves, keeps and logs in their place."""
_UNREPEATABLE = ("_runtime", "_per_second", "_preparation_time", "_num_tokens")
"""The endings of the metrics that differ from run to run. TRL counts tokens anew on a resume."""
_FROM_TRL = ("eval_entropy", "_mean_token_accuracy")
_OWN_STATE = "tuneyard.pt"
_STATE_FILES = ("optimizer.pt", "scheduler.pt", "scaler.pt", "trainer_state.json", _OWN_STATE)


def adapter_fields(model: Any) -> dict[str, str]:
    """The fields of a PEFT model's config, by the names under which they can be searched."""
    config = getattr(model, "active_peft_config", None)
    names = [field.name for field in dataclasses.fields(config)] if config else []
    return {prefix + name: name for name in names for prefix in ("", "lora_")}


def is_untrained_lora(model: Any) -> bool:
    """Whether it has a LoRA adapter that changes nothing yet, and so can be made anew."""
    outputs = [weight for name, weight in model.named_parameters() if "lora_B" in name]
    return bool(outputs) and not any(weight.any() for weight in outputs)


def with_whole_numbers(args: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with whole numbers for the training arguments that take no others."""
    whole = {one.name for one in dataclasses.fields(args) if one.type in (int, int | None)}
    return {n: int(v) if n in whole and isinstance(v, float) else v for n, v in settings.items()}


@dataclasses.dataclass(eq=False, repr=False)
class TrainerFunction:
    """Trains the trainer with a config. Each trial gets a copy of its own."""

    trainer: Any
    model: Any
    """What every trial starts from, if the trainer has no `model_init`."""
    hp_space: Callable[[Any], Any] | None
    """Optuna's function from a trial to its settings. With Ray's, the config is the settings."""
    compute_objective: Callable[[dict[str, float]], Any] | None
    metric: str | list[str]
    """What the search ranks by. For several directions, a name for each score."""
    folder: Path
    """Where the script's relative paths start."""
    digests: dict[str, str]
    """A digest of each thing that must be the same on a resume, by its name."""

    def __call__(self, config: dict[str, Any]) -> None:
        with suppress(OSError):
            os.chdir(self.folder)
        trainer = self.trainer
        self._configure(config)
        with passing_folder() as scratch, ExitStack() as afterwards:
            # A trainer is full of cycles, and the next trial needs its memory on the GPU.
            for release in (gc.collect, vars(trainer).clear, vars(self).clear):
                afterwards.callback(release)
            reporter = _Reporter(trainer, self._report, Path(scratch))
            trainer.add_callback(PrinterCallback)
            trainer.add_callback(reporter)
            trainer.train(resume_from_checkpoint=reporter.restore())
            metrics = reporter.metrics() or trainer.evaluate()
            trainer.save_model(final := f"{scratch}/final")
            self._report(metrics, final, done=True)

    def _configure(self, config: dict[str, Any]) -> None:
        """Makes the trainer what it would be, had the settings been typed into the script."""
        trainer, args = self.trainer, self.trainer.args
        number, _, repeat = str(trial_context().trial).partition("r")
        trial = optuna.trial.FixedTrial(config, int(number)) if self.hp_space else config
        settings = with_whole_numbers(
            args, (self.hp_space(trial) or {}) if self.hp_space else config
        )
        if repeat:  # `confirm` is to tell skill from luck.
            settings["seed"] = trial_context().seed % 2**32
        if self.model is not None:
            model = self._with_adapter(settings)
            trainer.model_init = lambda: model
        trainer.call_model_init = lambda _=None: self._build(trial)
        for name in settings.keys() & vars(args).keys():
            if vars(trainer).get(name, ...) == getattr(args, name):  # The trainer took a copy.
                setattr(trainer, name, settings[name])
            setattr(args, name, settings[name])
        args.output_dir = tune.get_context().get_trial_dir()
        vars(args).pop("_setup_devices", None)  # They were the driver's.
        args.__post_init__()
        if (smoothing := settings.get("label_smoothing_factor")) is not None:
            trainer.label_smoother = LabelSmoother(smoothing) if smoothing else None
        trainer._train_batch_size = args.train_batch_size
        trainer.create_accelerator_and_postprocess()

    def _build(self, trial: Any) -> Any:
        """Calls `model_init`. `SFTTrainer` has given its own head only to its first model."""
        model = type(self.trainer).call_model_init(self.trainer, trial)
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        sft = sys.modules.get("trl.trainer.sft_trainer")
        is_sft = sft and isinstance(self.trainer, sft.SFTTrainer) and "forward" not in vars(base)
        if is_sft and (add_head := getattr(sft, "add_fused_lm_head", None)):
            add_head(base, outputs=("log_probs", "entropy", "is_top1"))
        return model

    def _with_adapter(self, settings: Mapping[str, Any]) -> Any:
        """The model, with its adapter made as TRL would make it for these settings."""
        model, args, fields = self.model, self.trainer.args, adapter_fields(self.model)
        changes = {fields[name]: settings[name] for name in settings.keys() & fields.keys()}
        if not (changes or ("seed" in settings and fields and is_untrained_lora(model))):
            return model
        from peft import get_peft_model

        config, base = dataclasses.replace(model.active_peft_config, **changes), model.unload()
        set_seed(settings.get("seed", args.seed))
        return get_peft_model(base, config)

    def _report(self, metrics: dict[str, Any], saved: str | Path, done: bool = False) -> None:
        repeatable = {
            name: one for name, one in metrics.items() if not name.endswith(_UNREPEATABLE)
        }
        if self.compute_objective:
            score = self.compute_objective(dict(metrics))
        elif self.trainer.compute_metrics:
            own = {name: one for name, one in repeatable.items() if not name.endswith(_FROM_TRL)}
            score = default_compute_objective(own)
        elif losses := [one for name, one in metrics.items() if name.endswith("_loss")]:
            score = metrics.get("eval_loss", sum(losses))
        else:
            raise ValueError("The evaluation gave no loss. Give TrainingArguments label_names.")
        scores = score if isinstance(score, list | tuple) else [score]
        names = self.metric if isinstance(self.metric, list) else ["objective"]
        if len(scores) != len(names):
            raise ValueError(f"compute_objective gave {score}. Give one score for each direction.")
        repeatable |= dict(zip(names, scores, strict=True))
        tune.report(repeatable | {"done": done}, checkpoint=tune.Checkpoint.from_directory(saved))


class _Reporter(TrainerCallback):
    """Saves and reports after each evaluation but the last, and makes a resume exact.

    A trainer's own resume has two gaps. It skips batches without loading them, so that random
    crops, masks and orders differ. And it leaves out the weights that `save_model` renames, such
    as ViT's.
    """

    def __init__(self, trainer: Any, report: Callable[[Any, Path], None], scratch: Path) -> None:
        self._trainer, self._report, self._saved = trainer, report, scratch / "checkpoint"
        self._evaluations: list[dict[str, Any]] = []
        self._generators: dict[str, Any] = {}
        """Random states: as the epoch began, before the last step loaded its batches, and now."""
        self._restored: dict[str, Any] = {}

    def metrics(self) -> dict[str, Any]:
        """The current weights' metrics on all evaluation sets. Empty before they are scored."""
        return {name: one for found in self._evaluations for name, one in found.items()}

    def restore(self) -> str | None:
        """The checkpoint for the trainer to go on from, if the trial has one."""
        if not (checkpoint := tune.get_checkpoint()):
            return None
        checkpoint.to_directory(str(self._saved))
        for file in [*(self._saved / RESUME_STATE).iterdir()]:
            file.rename(self._saved / file.name)
        self._restored = torch.load(self._saved / _OWN_STATE, "cpu", weights_only=False)
        self._trainer.args.eval_on_start = False
        then = self._restored["generators"]
        self._trainer.get_resumed_dataloader = partial(self._rest_of_epoch, then)
        return str(self._saved)

    def _rest_of_epoch(self, then: dict[str, Any], loader: Any, skipped: int) -> Iterator[Any]:
        """Loads the epoch's batches again. A loader is one ahead of the step that it feeds."""
        loader.set_epoch(int(self._trainer.state.epoch))
        set_random_state(then["epoch"])
        batches, self._generators = iter(loader), dict(then)
        for at in range(skipped):
            if at == skipped - self._trainer.args.gradient_accumulation_steps:
                set_random_state(then["loaded"])
            next(batches)
        set_random_state(then["now"])
        yield from batches

    def on_epoch_begin(self, *_: Any, model: Any, **__: Any) -> None:
        if self._restored:
            model.load_state_dict(self._restored.pop("weights"), strict=False)
            set_random_state(self._restored.pop("generators")["now"])
        self._generators["epoch"] = self._generators["now"] = random_state()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._evaluations = []
        self._generators |= {"loaded": self._generators["now"], "now": random_state()}

    def on_evaluate(self, _: Any, state: Any, control: Any, metrics: Any, **__: Any) -> None:
        self._generators["now"] = random_state()
        if state.global_step and any(name.startswith("eval_") for name in metrics):
            self._evaluations.append(metrics)  # A subclass's `evaluate` may yet add to it.
            control.should_save = not control.should_training_stop

    def on_save(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        shutil.rmtree(saved := self._saved, ignore_errors=True)
        shutil.move(f"{args.output_dir}/checkpoint-{state.global_step}", saved)
        if control.should_training_stop or not self._evaluations:
            return
        named = {n for file in saved.glob("*.safetensors") for n in safe_open(file, "pt").keys()}  # noqa: SIM118
        trained = [(name, one) for name, one in model.named_parameters() if one.requires_grad]
        weights = {n: one for n, one in (*trained, *model.named_buffers()) if n not in named}
        torch.save({"weights": weights, "generators": self._generators}, saved / _OWN_STATE)
        (saved / "rng_state.pth").unlink()
        (saved / RESUME_STATE).mkdir()
        for file in filter(Path.exists, map(saved.joinpath, _STATE_FILES)):
            file.rename(saved / RESUME_STATE / file.name)
        try:
            self._report(self.metrics(), saved)
        except SystemExit:  # The trial is pruned.
            self._trainer.callback_handler.on_train_end(args, state, control)
            raise
