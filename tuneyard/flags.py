"""Every flag, with its type and help. The command line and `tuneyard.search` both read these."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [str(part) for part in value] if isinstance(value, list | tuple) else value


Names = Annotated[list[str], BeforeValidator(_split_commas)]


def flag(default: Any, help: str, **limits: Any) -> Any:
    return Field(default, description=help, **limits)


class _Flags(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ReadFlags(_Flags):
    """What settles a file that cannot be read by looking at it."""

    columns: Names | None = flag(None, "Column names A,B,... for a file with no header.")
    sep: str | None = flag(None, "The separator, when detection cannot know.")
    encoding: str | None = flag(None, "The text encoding, when detection cannot know.")
    sheet: str | None = flag(None, "The sheet of an xlsx file.")
    na_values: Names | None = flag(None, "More spellings of a missing value: A,B,...")


class SourceFlags(ReadFlags):
    """Where rows come from and how they are split."""

    data: str | None = flag(None, "The training file. Default: the embedded sample.")
    val: dict[str, str] | None = flag(None, "A validation file, or several: en=a.csv,de=b.csv.")
    test: str | None = flag(None, "A test file, scored for the winner only.")
    task: Literal["classification", "regression"] | None = flag(
        None, "classification or regression. Default: from the space, else from the target."
    )
    split: str = flag("random", "random, group:COL or time:COL.")
    dataset_size: int | None = flag(None, "Use N rows of --data, sampled by seed.", gt=0)


class TableFlags(SourceFlags):
    """The data flags of the table spaces."""

    target: Names | None = flag(None, "The column to predict, or several: A,B.")
    features: Names | None = flag(None, "The columns to learn from. Default: all the others.")
    drop: Names | None = flag(None, "Columns to leave out.")


class TextFlags(SourceFlags):
    """The data flags of the text spaces."""

    model_name_or_path: str = flag(
        "sentence-transformers/all-MiniLM-L6-v2", "A pretrained model: a hub name or a folder."
    )
    preprocessor: str | None = flag(None, "A tokenizer, if not the model's own.")
    trust_remote_code: bool = flag(False, "Run code that comes with the pretrained model.")
    dataset_name: str | None = flag(None, "A hub data set, in place of files.")
    subset_name: str | None = flag(None, "The hub data set's subset.")
    hub: Literal["huggingface", "modelscope"] = flag("huggingface", "huggingface or modelscope.")
    first_sequence: str | None = flag(None, "The text column.")
    second_sequence: str | None = flag(None, "The second text column of a pair.")
    label: str | None = flag(None, "The label column.")
    labels: Names | None = flag(None, "The label names, in order.")
    val_first_sequence: str | None = flag(None, "--first_sequence in the validation files.")
    val_second_sequence: str | None = flag(None, "--second_sequence in the validation files.")
    val_label: str | None = flag(None, "--label in the validation files.")
    max_length: int | None = flag(None, "Most tokens per row. Default: the model's limit.", gt=0)
    per_device_eval_batch_size: int = flag(64, "Rows per batch when scoring.", gt=0)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = flag("auto", "auto, fp32, bf16 or fp16.")
