"""Tokenises all rows of a search once, and keeps the result for the next search."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tuneyard.data.text import pretrained
from tuneyard.data.text.cache import cached_folder
from tuneyard.data.text.encode import encode_texts, encode_words
from tuneyard.data.text.sequences import tokens_file
from tuneyard.data.text.task import TOKENIZER_FOLDER, Task
from tuneyard.errors import InputError
from tuneyard.flags import TextFlags
from tuneyard.s3 import local_folder

# Raise it when the same inputs would give other files.
CACHE_FORMAT = 2
FACTS_FILE = "facts.json"
_OF_THE_MODEL = re.compile(r"(generation_)?config\.json|.*\.index\.json")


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


def request_for(
    flags: TextFlags, tags: bool, restore: Path | None = None, restored: Task | None = None
) -> Request:
    """Downloads the model and the tokenizer, if need be."""
    name = str(restore.absolute()) if restore else flags.model_name_or_path
    model = pretrained.fetch_model(local_folder(name))
    other = local_folder(flags.preprocessor)
    return Request(
        model=model,
        model_name=name,
        tokenizer=pretrained.fetch_tokenizer(other) if other else model,
        tokenizer_name=flags.preprocessor or name,
        tags=tags,
        max_length=restored.max_length if restored else flags.max_length,
        trust_remote_code=flags.trust_remote_code,
    )


def tokenise(request: Request, inputs: dict[str, list[list[Any]]]) -> tuple[Path, Facts]:
    """A cached folder with the tokenizer and the tokens of each part, given as its columns."""
    folder = cached_folder(_key(request, inputs), lambda new: _fill(new, request, inputs))
    return folder, Facts(**json.loads((folder / FACTS_FILE).read_text()))


def tokenizer_for(request: Request, columns: int) -> tuple[Path, Facts]:
    """The same with no rows: it checks the model and its tokenizer, and tokenises nothing."""
    return tokenise(request, {"none": [[]] * columns})


def tokenizer_identity(request: Request, facts: Facts) -> str:
    """Equal for models that give the same tokens, such as two sizes of one family.

    Unlike the cache's key, it outlasts an upgrade of the libraries.
    """
    config = json.loads((request.model / "config.json").read_bytes())
    options = [config.get("model_type"), config.get("tokenizer_class"), facts.max_length]
    files = pretrained.small_files(request.tokenizer)
    return _digest(options, [path for path in files if not _OF_THE_MODEL.fullmatch(path.name)])


def _key(request: Request, inputs: dict[str, list[list[Any]]]) -> str:
    libraries = [CACHE_FORMAT, version("transformers"), version("tokenizers")]
    options = [request.tags, request.max_length, request.trust_remote_code]
    files = [request.model / "config.json", *pretrained.small_files(request.tokenizer)]
    return _digest([libraries, options, inputs], files)


def _digest(values: list[Any], files: list[Path]) -> str:
    digest = hashlib.sha256(json.dumps(values).encode())
    for path in files:
        digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:32]


def _fill(folder: Path, request: Request, inputs: dict[str, list[list[Any]]]) -> None:
    tags, trust = request.tags, request.trust_remote_code
    config = pretrained.load_config(request.model, request.model_name, tags, trust)
    tokenizer = pretrained.load_tokenizer(request.tokenizer, request.tokenizer_name, tags, trust)
    max_length = _max_length(request, config, tokenizer, columns=len(next(iter(inputs.values()))))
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
