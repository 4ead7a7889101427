"""Tokenises all rows of a search once, and keeps the result for the next search."""

import hashlib
import json
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tuneyard.data.text import pretrained
from tuneyard.data.text.cache import cached_folder
from tuneyard.data.text.encode import encode_texts, encode_words
from tuneyard.data.text.sequences import tokens_file
from tuneyard.data.text.task import TOKENIZER_FOLDER
from tuneyard.errors import InputError

# Raise it when the same inputs would give other files.
CACHE_FORMAT = 2
FACTS_FILE = "facts.json"


@dataclass(frozen=True)
class Request:
    """Everything beside the rows that decides the tokens."""

    model: Path
    model_name: str
    tokenizer: Path
    tokenizer_name: str
    tags: bool
    max_length: int | None
    trust_remote_code: bool


@dataclass(frozen=True)
class Facts:
    """What only transformers can tell. It is cached too, which saves importing it again."""

    max_length: int
    pad_id: int
    pad_left: bool
    vocabulary: int
    learning_rates: list[float]


def tokenise(request: Request, inputs: dict[str, list[list[Any]]]) -> tuple[Path, Facts]:
    """A cached folder with the tokenizer and the tokens of each part, given as its columns."""
    folder = cached_folder(_key(request, inputs), lambda new: _fill(new, request, inputs))
    return folder, Facts(**json.loads((folder / FACTS_FILE).read_text()))


def _key(request: Request, inputs: dict[str, list[list[Any]]]) -> str:
    libraries = [CACHE_FORMAT, version("transformers"), version("tokenizers")]
    options = [request.tags, request.max_length, request.trust_remote_code]
    digest = hashlib.sha256(json.dumps([libraries, options, inputs]).encode())
    for path in [request.model / "config.json", *pretrained.small_files(request.tokenizer)]:
        digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:32]


def _fill(folder: Path, request: Request, inputs: dict[str, list[list[Any]]]) -> None:
    tags, trust = request.tags, request.trust_remote_code
    config = pretrained.load_config(request.model, request.model_name, tags, trust)
    tokenizer = pretrained.load_tokenizer(request.tokenizer, request.tokenizer_name, tags, trust)
    max_length = _max_length(request, config, tokenizer, columns=len(inputs["train"]))
    # Padding on the left would shift the positions of most models. XLNet reads the last column.
    pad_left = getattr(config, "summary_type", None) == "last"
    tokenizer.padding_side = "left" if pad_left else "right"
    tokenizer.model_max_length = max_length
    tokenizer.save_pretrained(folder / TOKENIZER_FOLDER)
    with pretrained.quiet_transformers():
        for stem, columns in inputs.items():
            if tags:
                sequences = encode_words(tokenizer, columns[0], max_length)
            else:
                sequences = encode_texts(tokenizer, columns, max_length)
            sequences.write(tokens_file(folder, stem))
    rates = list(pretrained.learning_rates(config))
    facts = Facts(max_length, tokenizer.pad_token_id, pad_left, len(tokenizer), rates)
    (folder / FACTS_FILE).write_text(json.dumps(asdict(facts)))


def _max_length(request: Request, config: Any, tokenizer: Any, columns: int) -> int:
    limit = pretrained.length_limit(config, tokenizer)
    if request.max_length is None:
        return limit or pretrained.FALLBACK_MAX_LENGTH
    if limit and request.max_length > limit:
        raise InputError(
            f"--max_length {request.max_length} is more than {request.model_name} takes. "
            f"Use at most {limit}."
        )
    least = tokenizer.num_special_tokens_to_add(pair=columns == 2) + columns
    if request.max_length < least:
        raise InputError(
            f"--max_length {request.max_length} leaves no room for text beside the special "
            f"tokens. Use at least {least}."
        )
    return request.max_length
