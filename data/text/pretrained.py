"""Finds a pretrained model's files, and loads its config and tokenizer."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tuneyard.errors import InputError, about_flag

SAFE_WEIGHTS = ["model*.safetensors"]
OLD_WEIGHTS = ["pytorch_model*.bin"]
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.tiktoken", "*.py", "*.jinja"]
# The limit of a model with no position table, whose tokenizer names none either.
FALLBACK_MAX_LENGTH = 512
RATE_FACTORS = (0.25, 1.0, 2.5)
"""The searched learning rates, as multiples of the one that suits a model."""
# RoBERTa and its kin, which number their positions from the pad id plus one.
_COUNT_FROM_PAD = (
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "xmod"),
    *("data2vec-text", "esm", "ibert", "layoutlmv3", "lilt", "longformer", "luke", "markuplm"),
)


@about_flag("model_name_or_path")
def fetch_model(name: str, revisions: dict[str, str]) -> Path:
    """The folder with the model's config, tokenizer and weights, downloaded if need be.

    A hub model is read at its commit in `revisions`. If that has none, the latest is put there.
    """
    flag = "model_name_or_path"
    folder = _fetch(name, flag, SMALL_FILES + SAFE_WEIGHTS, revisions)
    if not (folder / "config.json").is_file():
        raise InputError(f"--{flag}: {name} has no config.json, so it is not a transformers model.")
    if not weight_files(folder):
        folder = _fetch(name, flag, SMALL_FILES + OLD_WEIGHTS, revisions)
    if not weight_files(folder):
        raise InputError(f"--{flag}: {name} has no model.safetensors or pytorch_model.bin.")
    return folder


@about_flag("preprocessor")
def fetch_tokenizer(name: str, revisions: dict[str, str]) -> Path:
    return _fetch(name, "preprocessor", SMALL_FILES, revisions)


def weight_files(folder: Path) -> list[Path]:
    return _matching(folder, SAFE_WEIGHTS) or _matching(folder, OLD_WEIGHTS)


def small_files(folder: Path) -> list[Path]:
    return _matching(folder, SMALL_FILES)


def _matching(folder: Path, patterns: list[str]) -> list[Path]:
    files = sorted(path for path in folder.iterdir() if path.is_file())
    return [path for path in files if any(fnmatch(path.name, pattern) for pattern in patterns)]


def _fetch(name: str, flag: str, patterns: list[str], revisions: dict[str, str]) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        revisions.pop(flag, None)
        return path.resolve()
    if path.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"--{flag}: {name} is not a folder. Give a model's folder or hub name.")

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    pin = revisions.get(flag)
    try:
        with disable_progress_bars():
            folder = snapshot_download(
                name, revision=pin, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
    except Exception as error:  # The hub's client passes on its HTTP library's errors too.
        if pin:
            raise InputError(
                f'--{flag}: this search uses "{name}" at commit {pin}, which is not cached and '
                f"could not be downloaded ({first_line(error)}). Check the connection and "
                "HF_TOKEN. If the commit is gone, start a new search."
            ) from error
        raise InputError(
            f'--{flag}: "{name}" is not a folder and could not be downloaded from the Hugging Face '
            f"Hub ({first_line(error)}). Check the name and the connection; a private or gated "
            "model needs `hf auth login` or HF_TOKEN."
        ) from error
    revisions[flag] = Path(folder).name  # The hub's cache names a snapshot by its commit.
    return Path(folder)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hides progress bars and the report on the new head, and then restores the user's choice."""
    from transformers.utils import logging as library

    level = library.get_verbosity()
    library.set_verbosity(logging.ERROR)
    hook = library.set_tqdm_hook(lambda bar, given, named: bar(*given, **named | {"disable": True}))
    try:
        yield
    finally:
        library.set_verbosity(level)
        library.set_tqdm_hook(hook)


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def load_config(
    folder: Path, name: str, tags: bool, trust_remote_code: bool, writes: bool = False
) -> Any:
    """The model's config, if transformers can put the task's head on the model."""
    from transformers import AutoConfig
    from transformers.models.auto import modeling_auto as auto

    config = _load(AutoConfig, folder, name, trust_remote_code)
    known = getattr(auto, auto_class := head_class(config, tags, writes))._model_mapping
    remote = trust_remote_code and auto_class in getattr(config, "auto_map", {})
    problem = f"for which transformers has no {auto_class}"
    # BERT has a causal head too, under which it would see the very tokens that it is to predict.
    is_encoder = config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    has_decoder = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    if writes and is_encoder and not has_decoder:
        problem = "which reads texts and does not write them"
    elif type(config) in known or remote:
        return config
    raise InputError(
        f"{name} is a {config.model_type} model, {problem}. "
        "Choose another with --model_name_or_path.",
        flag="model_name_or_path",
    )


def head_class(config: Any, tags: bool, writes: bool) -> str:
    """The name of the Auto class that loads this model for the task."""
    if writes:
        return f"AutoModelFor{'Seq2Seq' if config.is_encoder_decoder else 'Causal'}LM"
    return f"AutoModelFor{'Token' if tags else 'Sequence'}Classification"


def decoder_start(config: Any, name: str) -> int | None:
    """The token that a sequence-to-sequence model begins with. None for a causal model."""
    if not config.is_encoder_decoder:
        return None
    if (start := getattr(config, "decoder_start_token_id", None)) is None:
        raise InputError(
            f"The config.json of {name} has no decoder_start_token_id. Add it in a copy of the "
            "model, or choose another with --model_name_or_path.",
            flag="model_name_or_path",
        )
    return start


@about_flag("preprocessor")
def load_tokenizer(folder: Path, name: str, tags: bool, trust_remote_code: bool) -> Any:
    """A tokenizer that can pad, and for tags can tell which word a token is from."""
    from transformers import AutoTokenizer

    tokenizer = _load(AutoTokenizer, folder, name, trust_remote_code)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"{name} has no tokenizer files. Name a tokenizer with --preprocessor.")
    if tags and not tokenizer.is_fast:
        raise InputError(
            f"The tokenizer of {name} cannot map tokens to words, which tagging needs. "
            "Name one that has a tokenizer.json with --preprocessor."
        )
    if tags and getattr(tokenizer, "add_prefix_space", None) is False:
        # Byte-level BPE would otherwise read each word as the continuation of the one before.
        tokenizer = _load(AutoTokenizer, folder, name, trust_remote_code, add_prefix_space=True)
    if tokenizer.pad_token is None:
        spare = tokenizer.eos_token or tokenizer.unk_token or "[PAD]"
        tokenizer.add_special_tokens({"pad_token": spare})
    return tokenizer


def _load(auto: Any, folder: Path, name: str, trust_remote_code: bool, **options: Any) -> Any:
    try:
        with quiet_transformers():
            return auto.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)
    except (OSError, ValueError, KeyError, TypeError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name} comes with its own Python code. "
                "If you trust its authors, add --trust_remote_code.",
                flag="trust_remote_code",
            ) from error
        raise InputError(
            f"{auto.__name__} cannot load {name}: {first_line(error)}. "
            "Check --model_name_or_path and --preprocessor.",
            flag="model_name_or_path",
        ) from error


def length_limit(config: Any, tokenizer: Any) -> int | None:
    """The most tokens that the model takes, if it or its tokenizer says so."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    if config.model_type in _COUNT_FROM_PAD:
        positions -= tokenizer.pad_token_id + 1
    elif positions % 16 == 2:  # MPNet, and models with their own code: 514 positions hold 512.
        positions -= 2
    # A tokenizer that does not know says 1e30.
    limits = [limit for limit in (positions, tokenizer.model_max_length) if 0 < limit < 1e9]
    return int(min(limits)) if limits else None


def learning_rates(config: Any, writes: bool = False) -> tuple[float, float, float]:
    """(low, default, high). Narrow, shallow models want far larger steps than large ones.

    The default is 1e-3 for BERT-Tiny, 1e-4 for MiniLM-L6, 4e-5 for BERT-base and 2e-5 for -large.
    For a model that `writes` it is that of LoRA: 2e-3 for GPT-2, and 3e-4 at a width of 4,096.
    """
    text = config.get_text_config()
    width, depth = getattr(text, "hidden_size", 768), getattr(text, "num_hidden_layers", 12)
    rate = 1.5e-3 * 768 / width if writes else 1e-3 * (256 / (width * depth)) ** 0.9
    default = float(f"{min(rate, 2e-3):.1g}")
    low, _, high = (float(f"{default * factor:.2g}") for factor in RATE_FACTORS)
    return low, default, high
