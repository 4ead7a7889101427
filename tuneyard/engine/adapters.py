"""Adapters step, save and restore a trial's code, whatever form it has."""

import importlib.util
import inspect
import json
import pickle
import random
import shutil
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from types import CodeType
from typing import Any, Protocol

import numpy as np
from ray.tune import PlacementGroupFactory, Trainable

from tuneyard.core.family import Config, FamilyTrainable, Progress, Trainer, TrialContext
from tuneyard.core.scratch import passing_folder
from tuneyard.decisions.records import JACKKNIFE
from tuneyard.engine import faults, ray_compat

_FORMAT2_NOTES = ".tuneyard.json"
"""In a checkpoint of format 2, a `SelfSavingAdapter`'s notes are among the code's own files."""


def copy_saved(saved: Path, target: Path) -> None:
    """Copies the code's own files out of a part of a checkpoint."""
    ours = shutil.ignore_patterns(_FORMAT2_NOTES)
    shutil.copytree(saved, target, dirs_exist_ok=True, ignore=ours)


class TrainableAdapter(Protocol):
    """One trial. Its numbers depend on its config and its seed, and never on earlier trials."""

    notes: Mapping[str, Any] = {}
    """What the adapter itself needs to go on from what `save` writes. It is set before `load`."""
    returned: Mapping[str, Any] | None = None
    """What the code returned as it ended."""

    def __init__(self, code: Any, config: Config, context: TrialContext, logdir: str) -> None: ...

    def train(self, epoch: int, progress: Progress) -> Mapping[str, Any] | None:
        """Runs one epoch, and returns what the code reported. None if the code ended instead."""

    def wind_up(self) -> bool:
        """Whether the code may yet return a score. If so, the next `train` only waits for it."""
        return False

    def loads_checkpoints(self) -> bool:
        """Whether the code is known to go on from what it saves. Many save only to keep a model."""
        return False

    def no_score(self) -> faults.TrialFault:
        """The fault of code that has ended before its first epoch."""
        raise NotImplementedError

    def checkpoint_epoch(self, epoch: int) -> int:
        """The epoch whose state `save` would write, after `epoch` have run. 0 if there is none."""

    def save(self, folder: Path) -> None:
        """Writes all that `load` needs to continue exactly."""

    def save_as_asked(self, folder: Path) -> None:
        """For a checkpoint that the user has asked for. Only such a save may affect the trial."""
        self.save(folder)

    def load(self, folder: Path, epoch: int) -> None: ...

    def close(self) -> None: ...

    def start_from(self, weights: Path, epoch: int) -> None:
        """Takes another trial's weights as those of this epoch."""
        self.load(weights, epoch)

    def keep_best(self, kept: Path) -> None:
        """Remembers the current weights as the best, in memory or in the local folder `kept`."""
        shutil.rmtree(kept)
        kept.mkdir()
        self.save(kept)

    def write_best(self, kept: Path, folder: Path) -> None:
        shutil.copytree(kept, folder, dirs_exist_ok=True)


class SelfSavingAdapter(TrainableAdapter):
    """For code that runs its own loop, and saves when it sees fit."""

    def __init__(self, code: Any, config: Config, context: TrialContext, logdir: str) -> None:
        self._code, self._config, self._context, self._logdir = code, config, context, logdir
        self._open = ExitStack()
        self._work = Path(self._open.enter_context(passing_folder()))
        self._latest = self._work / "latest"
        """A copy of what the code last saved."""
        self._latest_epoch = 0

    def _keep(self, saved: Path, epoch: int, notes: dict[str, Any]) -> None:
        """Takes over the folder `saved`."""
        shutil.rmtree(self._latest, ignore_errors=True)
        saved.rename(self._latest)
        self._latest_epoch, self.notes = epoch, notes

    def checkpoint_epoch(self, epoch: int) -> int:
        return self._latest_epoch

    def save(self, folder: Path) -> None:
        shutil.copytree(self._latest, folder, dirs_exist_ok=True)

    def load(self, folder: Path, epoch: int) -> None:
        self.start_from(folder, epoch)
        self.notes = self.notes or json.loads((folder / _FORMAT2_NOTES).read_bytes())

    def start_from(self, weights: Path, epoch: int) -> None:
        copy_saved(weights, self._latest)
        self._latest_epoch = epoch

    def close(self) -> None:
        self._open.close()


class ClassAdapter(TrainableAdapter):
    """A `tune.Trainable`. Each trial has a new instance, so a reused actor hands nothing down."""

    def __init__(self, code: Any, config: Config, context: TrialContext, logdir: str) -> None:
        self._context = context
        self._can_save = code.save_checkpoint is not Trainable.save_checkpoint
        members = {"trial_id": context.trial_id, "trial_name": context.trial_name}
        members |= {"trial_resources": PlacementGroupFactory(context.bundles)}
        members |= ray_compat.own_logdir(logdir)
        wrapped = type(code)(code.__name__, (code,), members | self._members())
        if not context.seeds_epochs:
            import_frameworks(code.setup)
        seeded = self._seed(0)
        self._instance = wrapped(dict(config))
        if context.seeds_epochs and seeded is not None and seeded != _frameworks():
            # `setup` imported a framework and drew from it unseeded, as no later trial will.
            self._instance.stop()
            self._seed(0)
            self._instance = wrapped(dict(config))

    def _members(self) -> dict[str, Any]:
        return {}

    def _seed(self, epoch: int) -> list[str] | None:
        """Returns the frameworks that it has seeded."""
        seed_globals(self._context.seed, epoch)
        return _frameworks()

    def train(self, epoch: int, progress: Progress) -> Mapping[str, Any]:
        if self._context.seeds_epochs:
            self._seed(epoch)
        ray_compat.set_iteration(self._instance, epoch - 1)
        result = self._instance.step()
        ray_compat.set_iteration(self._instance, epoch)
        if not self._context.seeds_epochs:
            self.notes = random_state()
        if not isinstance(result, Mapping):
            raise TypeError(f"step() must return a dict of metrics, not {type(result).__name__}.")
        return result

    def checkpoint_epoch(self, epoch: int) -> int:
        return epoch if self._can_save else 0

    def loads_checkpoints(self) -> bool:
        return type(self._instance).load_checkpoint is not Trainable.load_checkpoint

    def save(self, folder: Path) -> None:
        self._instance.save(str(folder))
        if self.notes:  # `save_checkpoint` may have drawn, as for an example input.
            set_random_state(self.notes)

    def save_as_asked(self, folder: Path) -> None:
        self._instance.save(str(folder))
        self.notes = self.notes and random_state()

    def load(self, folder: Path, epoch: int) -> None:
        ray_compat.set_iteration(self._instance, epoch)
        pickled = folder / ray_compat.DICT_CHECKPOINT
        saved = pickle.loads(pickled.read_bytes()) if pickled.exists() else str(folder)
        self._instance.load_checkpoint(saved)
        if self.notes and not self._context.draws_anew:
            set_random_state(self.notes)

    def close(self) -> None:
        self._instance.stop()


class ModelAdapter(ClassAdapter):
    """A model family's Trainable, which holds its best weights in memory and exports a model."""

    _instance: FamilyTrainable
    _snapshot: Any = None

    @property
    def trainer(self) -> Trainer:
        return self._instance.model_trainer

    def _members(self) -> dict[str, Any]:
        return {"trial_context": self._context}

    def _seed(self, epoch: int) -> None:
        """Seeds nothing, since a trainer has generators of its own."""

    def train(self, epoch: int, progress: Progress) -> Mapping[str, Any]:
        self._instance.epoch_progress = progress
        scores = super().train(epoch, progress)
        if isinstance(self._context.trial, int) or not np.isfinite(scores.get("val_loss", 0)):
            return scores
        return {**scores, JACKKNIFE: json.dumps(self.trainer.val_jackknife())}

    def start_from(self, weights: Path, epoch: int) -> None:
        self.trainer.load_weights(weights)

    def keep_best(self, kept: Path) -> None:
        self._snapshot = self.trainer.snapshot()

    def write_best(self, kept: Path, folder: Path) -> None:
        if self._snapshot is None:  # The best epoch came before the trial was resumed.
            super().write_best(kept, folder)
        else:
            self.trainer.write_weights(self._snapshot, folder)


def seed_globals(trial_seed: int, epoch: int) -> None:
    """Seeds the global generators for one epoch."""
    seed = random.Random(f"epoch/{trial_seed}/{epoch}").getrandbits(31)
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
    if "keras" in sys.modules:
        sys.modules["keras"].utils.set_random_seed(seed)


def import_frameworks(function: Any) -> None:
    """Imports the frameworks that a function would, so that they can be seeded before it runs."""
    names = {name.partition(".")[0] for code in own_code(function) for name in code.co_names}
    for name in ("torch", "keras"):
        if name in names and importlib.util.find_spec(name):
            importlib.import_module(name)


def own_code(function: Any) -> list[CodeType]:
    """The code of a function and of those that it wraps. Ray's wrappers are left out."""
    cells = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    functions = filter(inspect.isfunction, (function, getattr(function, "func", None), *cells))
    return [one.__code__ for one in functions if not str(one.__module__).startswith("ray.")]


def _frameworks() -> list[str]:
    return [name for name in ("torch", "keras") if name in sys.modules]


def random_state() -> dict[str, Any]:
    state: dict[str, Any] = {"python": random.getstate()}
    state["numpy"] = np.random.get_state(legacy=False)
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state()
        state["cuda"] = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return state


def set_random_state(state: Mapping[str, Any]) -> None:
    """Sets the global generators to a `random_state`, which may have been through JSON."""
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(state["numpy"])
    if "torch" in state and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.ByteTensor(state["torch"]))
        for device, words in enumerate(state["cuda"][: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(torch.ByteTensor(words), device)
