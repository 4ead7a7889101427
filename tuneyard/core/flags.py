"""Every flag, with its type, its help and its rules. `--help` and the form are derived."""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, field_validator

from tuneyard.core.declaring import Flags, Joined, Names, fields, flag, label, split_commas, tidy
from tuneyard.errors import InputError, did_you_mean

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
                f'--constraint cannot be "{text}". Write NAME<=X or NAME>=X.',
                "constraint",
                "Put it in quotes so that the shell leaves it alone: --constraint 'predict_ms<=5'.",
            )
        return cls(match[1], match[2], float(match[3]))

    def __str__(self) -> str:
        return f"{self.metric}{self.relation}{self.bound:.12g}"

    def excess(self, value: float | None) -> float:
        if value is None:
            return math.inf
        beyond = value - self.bound if self.relation == "<=" else self.bound - value
        return max(0, beyond) / (abs(self.bound) or 1)


_file = partial(flag, None, file=True)
_limit = partial(flag, limit=True)
_how_many = partial(flag, None, not_with="debug", harmless=1)
"""A number of GPUs, nodes or trials at once. `--debug` allows one at most."""


class ReadFlags(Flags):
    """What settles a file that cannot be read by looking at it."""

    sep: str | None = flag(None, "The separator, when detection cannot know.", "Separator")
    encoding: str | None = flag(None, "The text encoding, when detection cannot know.")
    sheet: str | None = flag(None, "The sheet of an xlsx file.")
    columns: Names | None = flag(None, "Names A,B,... for a file with no header.", "Column names")
    na_values: Names | None = flag(None, "More spellings of missing: A,B,...", "Missing values")
    decimal: Literal["point", "comma"] | None = flag(
        None, "point or comma, when 1,234 could be read both ways.", "Decimal mark"
    )
    date_order: Literal["dmy", "mdy"] | None = flag(
        None, "dmy or mdy, when 01/02/2024 could be read both ways.", "Date order"
    )
    ragged: Literal["pad", "skip"] | None = flag(
        None, "pad short rows with missing values, or skip rows of the wrong length.", "Ragged rows"
    )


_TASK = flag(None, "classification, regression, or for text multilabel.", "Kind of target", "auto")
_SPLIT_OFF = "split from the training file"
_PRESET = "the space's own"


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

    data: str | None = _file("The rows to learn from.", "Training file", "the embedded sample")
    val: dict[str, str] | None = _file(
        "Validation files: FILE, or en=a.csv,de=b.csv.", "Validation file", _SPLIT_OFF
    )
    test: str | None = _file("A test file, scored for the winner only.", "Test file", _SPLIT_OFF)
    task: Literal["classification", "regression"] | None = _TASK
    split: str = flag("auto", "auto, random, group:COL or time:COL. auto looks for leaks.")
    dataset_size: int | None = flag(
        None, "Use N rows, sampled by seed.", "Rows to use", "all", gt=0
    )
    class_weight: Literal["balanced"] | None = flag(
        None, "balanced: every class weighs the same in training.", "Class weights", "none"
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

    target: Names | None = flag(
        None, "The column to predict, or several: A,B.", "Columns to predict", "the sample's"
    )
    features: Names | None = flag(
        None, "The input columns: A,B,...", "Columns to learn from", "all the others"
    )
    drop: Names | None = flag(None, "Columns to leave out.", "Columns to leave out", "none")
    val_size: float | None = flag(
        None, "The share that validates.", "Validation share", "0.1", gt=0, lt=1
    )
    test_size: float | None = flag(None, "The share that tests.", "Test share", "0.1", ge=0, lt=1)
    cv: int | None = flag(
        None, "Score each trial on K folds. 1: on one split.", "Folds", ge=1, le=20
    )
    sample_weight: str | None = flag(
        None, "The column with each row's weight.", "Column of weights", "none"
    )
    plain_inputs: bool = False
    """Whether `auto` leaves out prose and rare levels, as a search that began without them must."""


def _model_flag(default: str) -> Any:
    about = "A pretrained model: a hub name or a folder. A list is searched."
    return flag(default, about, "Pretrained model")


class PretrainedFlags(SourceFlags):
    """The data flags that all transformer spaces have."""

    model_name_or_path: str = _model_flag("sentence-transformers/all-MiniLM-L6-v2")
    preprocessor: str | None = flag(None, "The tokenizer to use.", "Tokenizer", "the model's own")
    trust_remote_code: bool = flag(False, "Run code that comes with the pretrained model.")
    dataset_name: str | None = flag(
        None, "A hub data set or its folder, in place of files.", "Data set"
    )
    subset_name: str | None = flag(None, "The hub data set's subset.", "Subset", "none")
    hub: Literal["huggingface", "modelscope"] = flag("huggingface", "huggingface or modelscope.")
    max_length: int | None = flag(
        None, "Most tokens per row, or a list.", "Most tokens", "the model's limit", gt=0
    )
    per_device_eval_batch_size: int = flag(64, "Rows per batch when scoring.", gt=0)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = flag("auto", "auto, fp32, bf16 or fp16.")
    revisions: dict[str, str] = {}
    """The commit that each hub model and data set was first read at, by the flag that names it.

    Models that are searched go by their own names.
    """
    choices: dict[str, list[Any]] = {}
    """The values of the flags that are searched."""


class TextFlags(PretrainedFlags):
    """The data flags of `text` and `tokens`."""

    task: Literal["classification", "regression", "multilabel"] | None = _TASK  # type: ignore[assignment]
    first_sequence: str | None = flag(None, "The text column.", "Text column")
    second_sequence: str | None = flag(
        None, "The second text of a pair.", "Second text column", "none"
    )
    label: str | None = flag(None, "The label column, or several 0/1 columns: A,B.", "Label column")
    labels: Names | None = flag(None, "The label names, in order.")
    val_first_sequence: str | None = flag(None, "--first_sequence in the validation files.")
    val_second_sequence: str | None = flag(None, "--second_sequence in the validation files.")
    val_label: str | None = flag(None, "--label in the validation files.")
    label_smoothing: float | None = flag(
        None, "The share of a target spread over all classes. Default: 0.1.", ge=0, lt=1
    )
    one_label: bool = False
    """Whether a cell that lists labels is one class all the same, as it was in format 1."""
    plain_recipe: bool = False
    """Whether classes keep the pretrained pooler and numbers keep dropout, as in format 1."""


class GenerateFlags(PretrainedFlags):
    """The data flags of `generate`."""

    model_name_or_path: str = _model_flag("HuggingFaceTB/SmolLM2-360M-Instruct")
    prompt: str | None = flag(None, "The column of prompts.", "Prompt column")
    response: str | None = flag(None, "The column of responses to learn.", "Response column")
    messages: str | None = flag(None, "A column of chats, in place of those two.", "Chat column")
    # A response has no classes, so these are no flags here.
    task: None = None
    class_weight: None = None
    threshold: None = None
    positive: None = None


class SearchFlags(Flags):
    """What decides a search's numbers. A resume may change only the limits, and only upward."""

    schedule: str = flag(
        "grid",
        "grid: every point; random: sampled points; asha: weak trials stop early; "
        "pbt: weak trials go on from strong ones.",
        unset=_PRESET,
    )
    sampler: str = flag("grid", "How to draw points: grid, random, tpe, bayes.", unset=_PRESET)
    trials: int | None = _limit(None, "How many trials to run. A grid runs whole by default.", gt=0)
    stop: int = _limit(100, "Most epochs per trial. Also --epochs.", "Most epochs", _PRESET, gt=0)
    patience: int = flag(
        0, "End a trial after N epochs without a better score; 0: never.", unset=_PRESET, ge=0
    )
    grace_period: Annotated[float | int, AfterValidator(tidy)] = flag(
        1,
        "Epochs before ASHA first judges a trial, or per PBT round. A fraction with --eval_every.",
        unset=_PRESET,
        gt=0,
    )
    eval_every: int | None = flag(
        None,
        "Score, save and prune every N rows. 0: only at an epoch's end.",
        "Rows between scores",
        "chosen for the data",
        needs="first_rung",
        ge=0,
    )
    reduction_factor: int = flag(3, "ASHA keeps one trial in N at each rung.", ge=2)
    metric: Joined = flag(
        "", "The metric to rank by, or several for a Pareto front: A,B.", "Rank by"
    )
    mode: Joined = flag(
        "min", "min or max, for each metric. Known for the built-in ones.", "Better is", "auto"
    )
    rank: Literal["best", "last"] = flag("best", "Which epoch's score is a trial's: best or last.")
    constraint: Names = flag(
        [],
        f"Limits on metrics: 'NAME<=X,NAME>=Y'. Built-in models have {' and '.join(COSTS)}.",
        "Limits",
        not_with="pbt",
    )
    warm_start: Names = flag(
        [], "Searches for the sampler to learn from: DIR,DIR.", "Earlier searches", not_with="pbt"
    )
    seed: int = flag(0, "Seeds the split, the sampler and every trial.", ge=0, lt=2**32)
    restore: str | None = flag(None, "Start every trial from this checkpoint's weights.")
    backend: Literal["auto", "tensorflow", "jax"] = flag(
        "auto", "What runs a Keras model: auto, tensorflow or jax.", needs="backends"
    )
    ensemble: int = flag(
        1, "Blend at most N trials, if that beats the best one.", needs="blends", harmless=1, gt=0
    )
    refit: bool = flag(
        False, "Train what is exported again, on training and validation rows.", needs="blends"
    )

    @field_validator("mode")
    @classmethod
    def _are_modes(cls, value: str) -> str:
        for mode in (modes := split_commas(value)):
            if mode not in ("min", "max"):
                raise InputError(f'--mode cannot be "{mode}". {did_you_mean(mode, ["min", "max"])}')
        return ",".join(modes)

    @field_validator("constraint")
    @classmethod
    def _are_limits(cls, value: list[str]) -> list[str]:
        return [str(Limit.parse(text)) for text in value]


class RunFlags(Flags):
    """Where and for how long a search runs. A resumed search may change any of these."""

    cpu: float = flag(1, "CPUs per trial.", "CPUs per trial", ge=0.01)
    gpu: float | None = _how_many("GPUs per trial.", "GPUs per trial", "1 if it can use one", ge=0)
    strict_resources: bool = flag(False, "Refuse to run on fewer GPUs than --gpu.")
    distributed: bool = flag(
        False,
        "Spread each transformer trial over several nodes.",
        needs="spans_nodes",
        not_with="debug",
    )
    num_nodes: int | None = _how_many(
        "Nodes per distributed trial.", "Nodes per trial", "all that fit", needs="spans_nodes", gt=0
    )
    concurrency: int | None = _how_many("Trials at once.", "Trials at once", "all that fit", gt=0)
    time_budget: float | None = _limit(
        None, "Finish after S running seconds in all.", "Time budget (s)", "none", gt=0
    )
    target_score: float | None = _limit(
        None, "Finish once a trial's score is as good as X.", unset="none"
    )
    plateau: int = _limit(
        0,
        "Finish after N trials in a row bring no gain.",
        "End after trials with no gain",
        "never",
        not_with="pbt",
        ge=0,
    )
    epoch_timeout: float | None = flag(
        None, "Fail a trial whose epoch exceeds S seconds.", not_with="debug", gt=0
    )
    checkpoint_freq: int | None = flag(
        None, "Save every N epochs. Default: by time, or with each score of --eval_every.", gt=0
    )
    checkpoint_at_end: bool = flag(True, "Kept trials retain their last state, to be continued.")
    keep: int = flag(3, "How many of the best trials keep their weights.", gt=0)
    address: str | None = flag(
        None,
        "A Ray cluster: HOST:PORT or auto on one of its nodes, or http://HEAD:8265 for a job.",
        "Ray address",
        "a private local one",
        not_with="debug",
        harmless="local",
    )
    mlflow: str | None = flag(None, "A tracking URI, or off. Default: sqlite:///mlflow.db.")
    dashboard: bool = flag(True, "Serve Ray's dashboard.", not_with="debug")
    tensorboard: bool = flag(
        False, "Write TensorBoard's files into the search folder.", "TensorBoard"
    )
    # Every pydantic class already has a `register`.
    register_as: str | None = flag(
        None,
        "Put the winner in MLflow's registry under this name.",
        needs="predictor_class",
        alias="register",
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
        None, "The search folder, or s3://...", "Search folder", "results/<space>-<time>"
    )
    resume: str | None = flag(None, "Continue or extend the search in DIR. Alone: the latest.")
    detach: bool = flag(
        False, "Start the search, print its folder and return. It goes on alone.", not_with="debug"
    )
    keep_alive: bool = flag(
        False, "Keep the dashboard up after the search, until Ctrl-C.", not_with="debug"
    )
    push: str | None = flag(
        None, "Upload the winner to this private Hugging Face repository.", "Push to the Hub"
    )
    dry_run: bool = flag(False, "Check everything and print the plan.")
    debug: bool = flag(False, "Run trials one at a time in this process, for prints and debuggers.")


SECTIONS: dict[str, list[type[Flags]]] = {
    "Search": [SearchFlags],
    "Running": [CommandFlags, RunFlags],
    "Data": [SourceFlags],
    "Tables": [TableFlags],
    "Pretrained models, in text, tokens and generate": [PretrainedFlags],
    "Text": [TextFlags],
    "Writing": [GenerateFlags],
}
"""As `--help` lists the flags."""
COMMON_GROUPS = (SearchFlags, RunFlags, CommandFlags)
COMMON_FLAGS = fields(*COMMON_GROUPS)
"""The flags of every search. Those of its data depend on its model family."""
LIMITS = {name: label(name, one) for name, one in COMMON_FLAGS.items() if one.limit}
"""The labels of the flags that end a search, and that a resume may raise."""
FILE_FLAGS = [name for name, one in fields(SourceFlags).items() if one.file]
EXPORT_FLAGS = ["cpu", "gpu", "address", "debug", *FILE_FLAGS]
"""What `export` may change of a search: where the trial runs, and where its data is now."""


def ruled_out(flags: Mapping[str, Any], way: str) -> list[str]:
    """Those of the flags that ask for something which this way of running cannot give."""
    useless = {name: one for name, one in COMMON_FLAGS.items() if one.not_with == way}
    return [name for name, one in useless.items() if one.asks_for_something(flags.get(name))]
