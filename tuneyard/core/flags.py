"""Every flag, with its type and help. The command line and `tuneyard.search` both read these."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator
from pydantic.fields import FieldInfo

from tuneyard.errors import InputError, did_you_mean


def _split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [str(part) for part in value] if isinstance(value, list | tuple) else value


def _join_commas(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


Names = Annotated[list[str], BeforeValidator(_split_commas)]
Joined = Annotated[str, BeforeValidator(_join_commas)]

COSTS = ("parameters", "predict_ms")
"""What built-in models measure of themselves, if an objective or a limit names one of them."""


class Limit(NamedTuple):
    """One `--constraint`."""

    metric: str
    relation: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"(.+?)\s*([<>]=)\s*([-+]?\d*\.?\d+(?:[eE][-+]?\d{1,2})?)", text)
        if not match:
            raise InputError(
                f'--constraint cannot be "{text}". Write NAME<=X or NAME>=X, in quotes so that '
                "the shell leaves it alone: --constraint 'predict_ms<=5'."
            )
        return cls(match[1], match[2], float(match[3]))

    def __str__(self) -> str:
        return f"{self.metric}{self.relation}{self.bound:.12g}"

    def excess(self, value: float | None) -> float:
        if value is None:
            return math.inf
        beyond = value - self.bound if self.relation == "<=" else self.bound - value
        return max(0, beyond) / (abs(self.bound) or 1)


def flag(default: Any, help: str, **limits: Any) -> Any:
    return Field(default, description=help, **limits)


class Flags(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_by_name=True
    )


class ReadFlags(Flags):
    """What settles a file that cannot be read by looking at it."""

    columns: Names | None = flag(None, "Column names A,B,... for a file with no header.")
    sep: str | None = flag(None, "The separator, when detection cannot know.")
    encoding: str | None = flag(None, "The text encoding, when detection cannot know.")
    sheet: str | None = flag(None, "The sheet of an xlsx file.")
    na_values: Names | None = flag(None, "More spellings of a missing value: A,B,...")
    decimal: Literal["point", "comma"] | None = flag(
        None, "point or comma: the decimal mark, when 1,234 could be read both ways."
    )
    date_order: Literal["dmy", "mdy"] | None = flag(
        None, "dmy or mdy, when 01/02/2024 could be read both ways."
    )
    ragged: Literal["pad", "skip"] | None = flag(
        None, "pad short rows with missing values, or skip rows of the wrong length."
    )


_TASK_HELP = "classification, regression, or for text multilabel. Default: from the space or data."


class FoundSplit(BaseModel):
    """What `--split auto` found in the data."""

    rule: str = "random"
    """As `--split` would say it."""
    copies: int = 0
    """How many rows are copies of earlier ones, and stay with those."""
    entity: str | None = None
    """A column, such as the shop, whose new values get a score of their own."""
    findings: list[str] = []


class SourceFlags(ReadFlags):
    """Where rows come from, how they are split, and how their classes count."""

    data: str | None = flag(None, "The training file. Default: the embedded sample.")
    val: dict[str, str] | None = flag(None, "A validation file, or several: en=a.csv,de=b.csv.")
    test: str | None = flag(None, "A test file, scored for the winner only.")
    task: Literal["classification", "regression"] | None = flag(None, _TASK_HELP)
    split: str = flag("auto", "auto, random, group:COL or time:COL. auto looks for leaks.")
    dataset_size: int | None = flag(None, "Use N rows of --data, sampled by seed.", gt=0)
    class_weight: Literal["balanced"] | None = flag(
        None, "balanced: every class weighs the same in training."
    )
    threshold: float | Literal["best"] | None = flag(
        None, "best, or the probability above which the positive class or a label is predicted."
    )
    positive: str | None = flag(
        None, "Of two classes, the one to find. Default: yes, true or 1; else the rarer."
    )
    found_split: FoundSplit | None = None
    """Kept from a search's start, so that a resume splits the same."""
    plain_scores: bool = False
    """Whether scores are as in formats 1 and 2: not calibrated, weighted or kept from going
    below zero, and with the second class as the positive one."""

    @field_validator("threshold")
    @classmethod
    def _is_a_probability(cls, value: Any) -> Any:
        if isinstance(value, float) and not 0 < value < 1:
            raise InputError(f"--threshold {value:g} must be above 0 and below 1, or best.")
        return value


class TableFlags(SourceFlags):
    """The data flags of the table spaces."""

    target: Names | None = flag(None, "The column to predict, or several: A,B.")
    features: Names | None = flag(None, "The columns to learn from. Default: all the others.")
    drop: Names | None = flag(None, "Columns to leave out.")
    val_size: float | None = flag(None, "The share that validates. Default: 0.1.", gt=0, lt=1)
    test_size: float | None = flag(None, "The share that tests. Default: 0.1.", ge=0, lt=1)
    cv: int | None = flag(None, "Score each trial on K folds. 1: on one split.", ge=1, le=20)
    sample_weight: str | None = flag(None, "The column with each row's weight.")


class TextFlags(SourceFlags):
    """The data flags of the text spaces."""

    task: Literal["classification", "regression", "multilabel"] | None = flag(None, _TASK_HELP)  # type: ignore[assignment]
    model_name_or_path: str = flag(
        "sentence-transformers/all-MiniLM-L6-v2",
        "A pretrained model: a hub name or a folder. A list is searched.",
    )
    preprocessor: str | None = flag(None, "A tokenizer, if not the model's own.")
    trust_remote_code: bool = flag(False, "Run code that comes with the pretrained model.")
    dataset_name: str | None = flag(None, "A hub data set, in place of files.")
    subset_name: str | None = flag(None, "The hub data set's subset.")
    hub: Literal["huggingface", "modelscope"] = flag("huggingface", "huggingface or modelscope.")
    first_sequence: str | None = flag(None, "The text column.")
    second_sequence: str | None = flag(None, "The second text column of a pair.")
    label: str | None = flag(None, "The label column, or several 0/1 columns: A,B.")
    labels: Names | None = flag(None, "The label names, in order.")
    val_first_sequence: str | None = flag(None, "--first_sequence in the validation files.")
    val_second_sequence: str | None = flag(None, "--second_sequence in the validation files.")
    val_label: str | None = flag(None, "--label in the validation files.")
    max_length: int | None = flag(
        None, "Most tokens per row, or a list. Default: the model's limit.", gt=0
    )
    label_smoothing: float | None = flag(
        None, "The share of a target spread over all classes. Default: 0.1.", ge=0, lt=1
    )
    per_device_eval_batch_size: int = flag(64, "Rows per batch when scoring.", gt=0)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = flag("auto", "auto, fp32, bf16 or fp16.")
    revisions: dict[str, str] = {}
    """The commit that each hub model and data set was first read at, by the flag that names it.

    Models that are searched go by their own names.
    """
    choices: dict[str, list[Any]] = {}
    """The values of the flags that are searched."""
    one_label: bool = False
    """Whether a cell that lists labels is one class all the same, as it was in format 1."""
    plain_recipe: bool = False
    """Whether classes keep the pretrained pooler and numbers keep dropout, as in format 1."""


class SearchFlags(Flags):
    """What decides a search's numbers. Only `trials` and `stop` may change later, upward."""

    schedule: str = flag(
        "grid",
        "grid: every point; random: sampled points; asha: weak trials stop early; "
        "pbt: weak trials go on from strong ones.",
    )
    sampler: str = flag("grid", "How to draw points: grid, random, tpe, bayes.")
    trials: int | None = flag(None, "How many trials to run. A grid runs whole by default.", gt=0)
    stop: int = flag(100, "Most epochs per trial. Also --epochs.", gt=0)
    patience: int = flag(0, "End a trial after N epochs without a better score; 0: never.", ge=0)
    grace_period: int = flag(1, "Epochs before ASHA first judges a trial, or per PBT round.", gt=0)
    reduction_factor: int = flag(3, "ASHA keeps one trial in N at each rung.", ge=2)
    metric: Joined = flag("", "The metric to rank by, or several for a Pareto front: A,B.")
    mode: Joined = flag("min", "min or max, for each metric. Known for the built-in ones.")
    rank: Literal["best", "last"] = flag("best", "Which epoch's score is a trial's: best or last.")
    constraint: Names = flag(
        [], f"Limits on metrics: 'NAME<=X,NAME>=Y'. Built-in models have {' and '.join(COSTS)}."
    )
    warm_start: Names = flag([], "Earlier searches for the sampler to learn from: DIR,DIR.")
    seed: int = flag(0, "Seeds the split, the sampler and every trial.", ge=0, lt=2**32)
    restore: str | None = flag(None, "Start every trial from this checkpoint's weights.")
    backend: Literal["auto", "tensorflow", "jax"] = flag(
        "auto", "What runs a Keras model: auto, tensorflow or jax."
    )
    ensemble: int = flag(1, "Export a blend of at most N trials, if it beats the best one.", gt=0)
    refit: bool = flag(False, "Train what is exported again, on training and validation rows.")

    @field_validator("mode")
    @classmethod
    def _are_modes(cls, value: str) -> str:
        for mode in (modes := _split_commas(value)):
            if mode not in ("min", "max"):
                raise InputError(f'--mode cannot be "{mode}". {did_you_mean(mode, ["min", "max"])}')
        return ",".join(modes)

    @field_validator("constraint")
    @classmethod
    def _are_limits(cls, value: list[str]) -> list[str]:
        return [str(Limit.parse(text)) for text in value]


class RunFlags(Flags):
    """Where and for how long a search runs. A resumed search may change any of these."""

    cpu: float = flag(1, "CPUs per trial.", ge=0.01)
    gpu: float | None = flag(None, "GPUs per trial. Default: 1 if the trial can use one.", ge=0)
    strict_resources: bool = flag(False, "Refuse to run on fewer GPUs than --gpu.")
    distributed: bool = flag(False, "Spread each transformer trial over several nodes.")
    num_nodes: int | None = flag(None, "Nodes per distributed trial. Default: all that fit.", gt=0)
    concurrency: int | None = flag(None, "Trials at once. Default: all that fit.", gt=0)
    time_budget: float | None = flag(None, "Finish after S running seconds in all.", gt=0)
    target_score: float | None = flag(None, "Finish once a trial's score is as good as X.")
    plateau: int = flag(0, "Finish after N trials in a row bring no gain; 0: never.", ge=0)
    epoch_timeout: float | None = flag(None, "Fail a trial whose epoch exceeds S seconds.", gt=0)
    checkpoint_freq: int | None = flag(None, "Save every N epochs. Default: by time.", gt=0)
    checkpoint_at_end: bool = flag(True, "Kept trials retain their last state, to be continued.")
    keep: int = flag(3, "How many of the best trials keep their weights.", gt=0)
    address: str | None = flag(None, "An existing Ray cluster. Default: a private local one.")
    mlflow: str | None = flag(None, "A tracking URI, or off. Default: sqlite:///mlflow.db.")
    dashboard: bool = flag(True, "Serve Ray's dashboard.")
    tensorboard: bool = flag(False, "Write TensorBoard's event files into the search folder.")
    # Every pydantic class already has a `register`.
    register_as: str | None = flag(
        None, "Put the winner in MLflow's registry under this name.", alias="register"
    )

    @field_validator("register_as")
    @classmethod
    def _is_a_model_name(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"\w[\w .-]{0,199}", value):
            raise InputError(f'--register cannot be "{value}". Use letters, digits, . _ and -.')
        return value


class CommandFlags(Flags):
    """What holds for one command only, and is not stored."""

    output: str | None = flag(
        None, "The search folder, or s3://... Default: results/<space>-<time>."
    )
    resume: str | None = flag(None, "Continue or extend the search in DIR. Alone: the latest.")
    keep_alive: bool = flag(False, "Keep the dashboard up after the search, until Ctrl-C.")
    push: str | None = flag(None, "Upload the winner to this private Hugging Face repository.")
    dry_run: bool = flag(False, "Check everything and print the plan.")
    debug: bool = flag(False, "Run trials one at a time in this process, for prints and debuggers.")


LIMITS = {
    "trials": "Trials in all",
    "stop": "Most epochs",
    "time_budget": "Seconds in all",
    "target_score": "End at this score",
    "plateau": "End after trials with no gain",
}
"""The flags that end a search, and that a resume may raise, each with its label in a form."""

ALIASES = {
    "epochs": "stop",
    "learning_rate": "lr",
    "per_device_train_batch_size": "batch_size",
}

Model = TypeVar("Model", bound=BaseModel)


def fields(flags: type[BaseModel]) -> dict[str, FieldInfo]:
    """By the name that the user types. A field with no help is not a flag."""
    known = flags.model_fields.items()
    return {field.alias or name: field for name, field in known if field.description}


def checked(flags: type[Model], values: Mapping[str, Any]) -> Model:
    """Validates values as flags, and words any complaint for the person who typed them."""
    known = fields(flags)
    for name, value in values.items():
        if name not in known:
            raise unknown_flag(name, known)
        if isinstance(value, bool) and known[name].annotation is not bool:
            raise InputError(f"--{name} needs a value. {known[name].description}")
    try:
        return flags.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        name, given = str(problem["loc"][0]), str(problem["input"])
        rule = problem["msg"].replace("Input should", "It should").split(", unable to")[0]
        choices = re.findall(r"'(\w+)'", rule)
        fix = did_you_mean(given, choices) if problem["type"] == "literal_error" else f"{rule}."
        raise InputError(f'--{name} cannot be "{given}". {fix}') from None


def unknown_flag(name: str, valid: Iterable[str]) -> InputError:
    close = difflib.get_close_matches(name, list(valid), n=1)
    fix = f"Did you mean --{close[0]}?" if close else "--help lists the flags."
    return InputError(f"There is no flag --{name} here. {fix}")
