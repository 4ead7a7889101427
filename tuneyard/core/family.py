"""What a kind of model gives the service: a `ModelFamily`, its `Trainer` and its `Predictor`."""

from __future__ import annotations

import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from tuneyard.core.evaluation import Evaluation
from tuneyard.core.extras import require
from tuneyard.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from tuneyard.core.domains import Conditions, Domain
    from tuneyard.core.doubts import Doubts
    from tuneyard.core.flags import ReadFlags, SourceFlags
    from tuneyard.core.s3 import Place

Config = dict[str, Any]
Scores = dict[str, float]

Metric = Callable[..., float]
"""A user's own score, from the true and the predicted values."""

Progress = Callable[[int, int], None]
"""Called inside a long epoch with the batches done and the batches in all."""

NOT_PUSHABLE = "Only text models can be pushed to the Hub. Leave out --push."
NO_PROBABILITIES = (
    "Only a model of a row's class or labels gives probabilities. Do not ask for them."
)


@dataclass(frozen=True)
class Prepared:
    """What was understood of the data, once it is checked and written out for the workers."""

    fingerprint: str
    """A hash of the source rows' content. It ignores paths and library versions."""
    rows: dict[str, int]
    """`train_rows`, `val_rows` and `test_rows`."""
    metrics: list[str]
    """Every name that an epoch reports."""
    metric: str
    """The one that is ranked by default."""
    summary: list[str] = field(default_factory=list)
    """Plain lines for the user: rows, split, each column's role."""
    warnings: list[str] = field(default_factory=list)
    ranges: dict[str, tuple[float, float, float]] = field(default_factory=dict)
    """Log ranges that suit this data or model, as (low, default, high), by hyperparameter.

    They are searched unless the space or a flag sets what the family's `suited` names.
    """
    settled: dict[str, Any] = field(default_factory=dict)
    """Fields of the data flags that the spec is to keep, so that a resume reads the same."""
    needs_own_model: bool = False
    """Whether the rows are arrays, which no built-in model takes."""
    values_hash: str | None = None
    """A hash of the values as they were read, if `fingerprint` covers only a file's bytes."""
    is_read_as_before: Callable[[Iterable[Iterable[Place]]], bool] | None = None
    """Given the files of each model that a search has saved, whether those were trained on the
    values just read. It is all that a search which stored no `values_hash` has to go by."""
    wants_refit: bool = False
    """Whether the split keeps the latest rows from the trials, so that the export needs a refit."""
    eval_every: int = 0
    """The `--eval_every` that suits these rows."""


@dataclass(frozen=True)
class WorkerContext:
    """What stays the same for every trial that one worker runs."""

    data: Path
    """The folder that data preparation filled."""
    model: type | None = None
    """The user's `KerasModel` or `TransformerModel` subclass."""
    threads: int = 1
    gpus: float = 0
    """Per node, like `threads`."""
    nodes: int = 1
    """How many nodes one trial spans."""
    backend: str | None = None
    """The search's `--backend`, if its model has a choice."""
    metric: str = "val_loss"
    mode: str = "min"
    metrics: tuple[tuple[str, Metric], ...] = ()
    """The user's own, each with its name."""
    ensemble: int = 1
    refit: bool = False
    costs: bool = False
    """Whether each epoch also reports the model's size and prediction time."""
    evaluations: int = 1
    """How many equal stretches an epoch has under `--eval_every`. Each ends with a score."""
    cache: Path | None = None
    """A folder, yet to be made, that this node's workers share until the run ends."""


@dataclass(frozen=True)
class TrialContext:
    """What a trial's code may need to know besides its hyperparameters."""

    worker: WorkerContext
    trial: int | str
    """Its number, or "3r2" for a confirmation's second repeat of trial 3."""
    seed: int
    epochs: int
    enter: Callable[[], WorkerContext] | None = None
    """Sets up another Ray process for this search, on any node, and returns its context."""
    space: str = ""
    trial_id: str = ""
    trial_name: str = ""
    bundles: Sequence[Mapping[str, float]] = ({"CPU": 1},)
    """What Ray has reserved for the trial."""
    storage: Any = None
    """Where the search and the trial's folder are, in the form of Ray's `get_storage()`."""
    reads_prose: bool = True
    """Whether a script's metrics are read in other forms than `NAME=NUMBER` and JSON."""
    seeds_epochs: bool = True
    """Whether a class's global generators are seeded before each epoch, or only before `setup`."""
    draws_anew: bool = False
    """Whether its checkpoint's generators are left aside, since their draws led to an exception."""
    is_retry: bool = False
    """Whether it is being tried again after a failure."""
    pauses: bool = False
    """Whether the scheduler stops the trial and continues it from its checkpoint."""


@dataclass(frozen=True)
class SavedTrial:
    """An ended trial, with the weights of its best epoch."""

    number: int
    config: Config
    seed: int
    epoch: int
    weights: Path


class Trainer(ABC):
    """Trains one trial after another on one prepared data set.

    A worker keeps its trainer between trials, so that data and compiled code are reused. The
    numbers of a trial depend on the arguments of `start` alone, never on earlier trials.
    """

    def __init__(self, worker: WorkerContext) -> None:
        self.worker = worker

    @abstractmethod
    def start(self, config: Config, seed: int, epochs: int) -> None:
        """Begins a trial of at most `epochs` epochs, with new weights and a new optimizer."""

    @abstractmethod
    def train_epoch(self, epoch: int, progress: Progress | None = None) -> Scores:
        """Trains epoch number `epoch`, counted from 1, then scores the validation rows.

        Under `--eval_every` it trains one stretch, and `epoch` counts those from the trial's start.
        Weights that have diverged give NaN scores, not an exception.
        """

    @abstractmethod
    def snapshot(self) -> Any:
        """A copy of the current weights in memory."""

    @abstractmethod
    def write_weights(self, snapshot: Any, folder: Path) -> None:
        """Writes a weights folder: the snapshot, and the preprocessing that it depends on."""

    @abstractmethod
    def load_weights(self, folder: Path) -> None:
        """Gives the started trial the weights of a weights folder or an export."""

    def save(self, folder: Path) -> None:
        """Writes all that `load` needs to continue exactly. It is a weights folder too."""
        self.write_weights(self.snapshot(), folder)

    def load(self, folder: Path) -> None:
        """Continues the started trial from what `save` wrote."""
        self.load_weights(folder)

    def export(self, folder: Path) -> None:
        """Writes the current weights as a model that its `Predictor` can use alone."""
        self.write_weights(self.snapshot(), folder)

    def size_and_call(self) -> tuple[int, Callable[[], object]]:
        """The current model's number of parameters, and a call that predicts one encoded row."""
        raise InputError("This kind of model measures neither its size nor its prediction time.")

    def val_jackknife(self) -> list[float]:
        """The ranked metric, with each block of the validation rows left out in turn."""
        return []

    def finish(
        self, trials: Sequence[SavedTrial], folder: Path, deadline: float | None
    ) -> Evaluation:
        """Exports the search's model. The first trial is the winner, and has been started.

        Any others may join it in an ensemble. `deadline` is when the time budget runs out.
        """
        self.load_weights(trials[0].weights)
        self.export(folder)
        return Evaluation()


class Predictor(ABC):
    """An exported model that takes raw rows. It keeps no state, and threads may share it."""

    array: str | None = None
    """The input column, if each of its cells is an image or a sequence."""
    takes_words = False
    """Whether each input cell is a list of words."""
    predicts_numbers = False
    """Whether its predictions can have intervals. Then it has `profiled`."""

    def __init__(self, folder: Path, model: type | None = None) -> None:
        """`model` is the user's `KerasModel` or `TransformerModel` subclass, if there was one."""
        self.folder = folder
        self.model = model

    @abstractmethod
    def predict(
        self, frame: pd.DataFrame, doubts: Doubts | None = None, probabilities: bool = False
    ) -> pd.DataFrame:
        """The prediction columns alone, on the frame's index, in original units and labels.

        What is odd about the rows is added to `doubts`. `probabilities` adds a column
        `probability_<class>` for each class.
        """

    @abstractmethod
    def predict_chunks(
        self, path: Path, flags: ReadFlags, doubts: Doubts, probabilities: bool = False
    ) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        """All the rows of a file in order, a part at a time: as written, and their predictions."""

    def profiled(self, frame: pd.DataFrame) -> dict[Any, Any]:
        """The rows' inputs, as the `Columns` of `data/drift.py`."""
        return {}


@runtime_checkable
class ModelFamily(Protocol):
    """A kind of model. Subclass it, and add a line to `registry.FAMILIES`.

    The command line imports every family, so only its methods may import a framework.
    """

    name: str
    """Its key in the registry. Search folders and exports store it as their `kind`."""
    trainable: str
    """The import path of its `ModelTrainable`."""
    trainer: str
    predictor: str
    """The import paths of its `Trainer` and its `Predictor`, whose files may import a framework."""
    evaluator: str | None = None
    """The import path of its `Evaluator`, if `evaluate` can score its exports."""
    data_flags: type[SourceFlags]
    """Families with the same flags read the same data, so `--warm_start` works between them."""
    defaults: Config
    """Its hyperparameters, each with its default."""
    shape: Collection[str] = ()
    """The hyperparameters that the weights' shapes depend on."""
    mutable: Collection[str] = ()
    """The hyperparameters that PBT may change in mid-training. Without any, PBT is refused."""
    suited: Collection[str] = ()
    """The hyperparameters whose range `prepare` chooses."""
    listable: Collection[str] = ()
    """The data flags that are hyperparameters if listed. `prepare` gets them as `choices`."""
    left_to_models: Collection[str] = ()
    """The hyperparameters that mean to a user's own model whatever it makes of them."""
    format1_flags: Config = {}
    """Data flags under which a search of format 1 goes on as it began."""
    unlisted_export: re.Pattern[str] | None = None
    """The names of an export's files in formats 1 and 2, whose manifests did not list them."""
    model_base: type | None = None
    """What users subclass for `SearchSpace(model=...)`."""
    extra: str | None = None
    """The extra in pyproject.toml that brings its libraries, if a plain install does not."""
    backends: tuple[str, ...] = ()
    """The values of `--backend`. A search that names none was trained by the first."""
    decays: bool = False
    """Whether the learning rate reaches zero at the last epoch, so that `stop` cannot be raised."""
    first_rung: float = 0
    """Under `--eval_every`, the share of a trial after which its score says enough to prune it.
    With 0, the family cannot be scored inside an epoch."""
    spans_nodes: bool = False
    """Whether one trial can train on several nodes."""
    blends: bool = False
    """Whether its trainer's `finish` does `--ensemble` and `--refit`."""
    restores: bool = True
    """Whether `--restore` can start from a trial's last state."""
    takes_prose: bool = False
    """Whether its inputs are whole texts, which need large boxes in a form."""
    takes_words: bool = False
    """Whether each input is a list of words, and each prediction a tag for every word."""
    writes: bool = False
    """Whether each prediction is a text that the model has written."""
    alternatives: str = "wider ranges"
    """What else to try when a baseline is as good as the winner."""
    self_test: str | None = None
    """For `doctor`: the import path of a function that trains a tiny model on the fast path and on
    the plain one. It takes an empty folder and a number of GPUs, and returns two `PathRun`s."""

    def __hash__(self) -> int:
        return hash(self.trainable)

    @abstractmethod
    def prepare(self, flags: Any, seed: int, folder: Path, restore: Path | None) -> Prepared:
        """Checks the data and writes it into `folder`. `flags` is an instance of `data_flags`."""

    def for_space(self, prepared: Prepared, params: Mapping[str, Domain], own: bool) -> Prepared:
        """Changes the `ranges` that depend on a new search's `params`, or on an `own` model."""
        return prepared

    def ordered(self, portfolio: list[Config], data: Path, budget: float | None) -> list[Config]:
        """The known good settings, in the order that suits the prepared data and the budget."""
        return portfolio

    def conditions(self, params: Mapping[str, Domain]) -> Conditions:
        """When each of these hyperparameters counts, besides what the space's `only_if` says."""
        return {}

    def trainer_class(self) -> type[Trainer]:
        self.use_backend(None)
        return pkgutil.resolve_name(self.trainer)

    def predictor_class(self, export: Path) -> type[Predictor]:
        return pkgutil.resolve_name(self.predictor)

    def loading(self, export: Path) -> AbstractContextManager[None]:
        """Around the import of the user's code in `export` and the making of its predictor."""
        return nullcontext()

    @abstractmethod
    def inputs(self, export: Path) -> list[str]:
        """The columns that an exported model predicts from."""

    def example(self, export: Path) -> tuple[pd.DataFrame, pd.DataFrame] | None:
        """A made-up row for an exported model, and an answer, to show their types."""
        return None

    def check(self, name: str, value: Any) -> Any:
        """A hyperparameter's value in its normal form. Raises `InputError` if it is invalid."""
        return value

    def check_metrics(self, data: Path, metrics: Mapping[str, Metric]) -> list[str]:
        """Tries the user's metrics on what `prepare` wrote. Returns the names that they add."""
        raise InputError(f"{self.name} models take no metrics= of your own. Leave it out.")

    def unused_flags(self, params: Mapping[str, Domain]) -> Collection[str]:
        """The flags that have no effect on any trial with these hyperparameters."""
        return ()

    def libraries(self, backend: str | None) -> tuple[str, ...]:
        """The packages that it needs besides Tuneyard's own, the framework first."""
        return ()

    def export_libraries(self, export: Path) -> tuple[str, ...]:
        """Those that predicting with this export needs."""
        return self.libraries(None)

    def rank_backends(
        self, wanted: str, model: type | None, imports: Collection[str], gpu: bool
    ) -> list[str]:
        """What `--backend wanted` may mean, best first. `imports` are those of the user's files."""
        return []

    def use_backend(self, name: str | None) -> None:
        """Called before the user's code is imported, as it may import the framework."""
        return

    def uses_gpu(self, config: Config) -> bool:
        """Whether a trial with these settings needs the search's `--gpu`."""
        return True

    def starts_slowly(self, config: Config) -> bool:
        """Whether such a trial takes seconds to load or compile, which no budget can cut short."""
        return True

    def gpu_problem(self, gpus: float) -> str | None:
        """Why the framework cannot use the GPUs that this process holds, with the fix."""
        return f"{self.name} models use no GPU. Pass --gpu 0."

    def too_small(self, data: Path, params: Mapping[str, Domain]) -> str | None:
        """A warning if the model would not gain from several devices. It loads no framework."""
        return None

    def check_push(self, repo: str) -> None:
        """Refuses a `--push` that would fail at the end of the search."""
        raise InputError(NOT_PUSHABLE)

    def push(self, export: Path, repo: str, private: bool = True) -> str:
        """Uploads an exported model, and returns its URL."""
        raise InputError(NOT_PUSHABLE)


class FamilyTrainable(Protocol):
    """What the engine reads and sets on a family's Trainable, besides Ray's four hooks."""

    model_family: ModelFamily
    model_trainer: Trainer
    epoch_progress: Progress | None


def family_of(trainable: object) -> ModelFamily | None:
    """None for a user's own Trainable."""
    family = getattr(trainable, "model_family", None)
    return family if isinstance(family, ModelFamily) else None


def publisher(family: ModelFamily | None) -> ModelFamily:
    """The family to ask about `--push`."""
    if family is None:
        raise InputError(NOT_PUSHABLE)
    require(family.extra, "Pushing", only=["huggingface-hub"])
    return family
