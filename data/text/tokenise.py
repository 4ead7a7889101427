"""Turns texts and words into tokens, for training and predicting alike, and caches them."""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from tuneyard.core.flags import PretrainedFlags
from tuneyard.core.s3 import local_folder
from tuneyard.core.scratch import cache_folder
from tuneyard.data.text import pretrained
from tuneyard.data.text.chats import joined_prompts
from tuneyard.data.text.prompts import Prompter
from tuneyard.data.text.task import TOKENIZER_FOLDER, Sequences, tokens_file
from tuneyard.errors import InputError, about_flag

# A tokenizer's output is many times the size of the arrays that are kept from it.
CHUNK_ROWS = 4096
# Raise it when the same inputs would give other files.
CACHE_FORMAT = 5
FACTS_FILE = "facts.json"
_OF_THE_MODEL = re.compile(r"(generation_)?config\.json|.*\.index\.json")


def encode_texts(tokenizer: Any, columns: Sequence[list[str]], max_length: int) -> Sequences:
    """One sequence per row of one column or of a pair, truncated to `max_length`."""
    ids, types = [np.empty(0, np.int32)], [np.empty(0, np.int8)]
    lengths: list[int] = []
    too_long = 0
    for start in range(0, len(columns[0]), CHUNK_ROWS):
        chunk = [column[start : start + CHUNK_ROWS] for column in columns]
        whole = tokenizer(*chunk, truncation=False, return_attention_mask=False, verbose=False)
        rows, segments = whole["input_ids"], whole.get("token_type_ids")
        if over := [number for number, row in enumerate(rows) if len(row) > max_length]:
            texts = [[column[number] for number in over] for column in chunk]
            cut = tokenizer(*texts, truncation=True, max_length=max_length)
            for position, number in enumerate(over):
                rows[number] = cut["input_ids"][position]
                if segments:
                    segments[number] = cut["token_type_ids"][position]
            too_long += len(over)
        # Without special tokens (GPT-2) an empty text has no tokens, which no model accepts.
        rows = [row or [tokenizer.pad_token_id] for row in rows]
        ids.append(np.fromiter(chain.from_iterable(rows), np.int32))
        if segments:
            types.append(np.fromiter(chain.from_iterable(row or [0] for row in segments), np.int8))
        lengths += map(len, rows)
    sizes = np.array(lengths, np.int64)
    return Sequences(np.concatenate(ids), sizes, too_long, types=np.concatenate(types))


def encode_words(tokenizer: Any, sentences: list[list[str]], max_length: int) -> Sequences:
    """Marks exactly one token for every word. Long sentences are cut between words."""
    before, after = _special_tokens(tokenizer)
    room = max_length - len(before) - len(after)
    ids: list[int] = []
    starts, lengths = [], []
    too_long = 0
    for words in _word_pieces(tokenizer, sentences):
        windows = list(_windows([pieces[:room] for pieces in words], room))
        too_long += len(windows) > 1
        for window in windows:
            first = len(ids)
            ids += before
            for pieces in window:
                starts.append(len(ids))
                ids += pieces
            ids += after
            lengths.append(len(ids) - first)
    answered = np.zeros(len(ids), bool)
    answered[starts] = True
    sizes = np.array(lengths, np.int64)
    return Sequences(np.array(ids, np.int32), sizes, too_long, answered=answered)


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens that go before and after a sentence."""
    encoded = tokenizer(["a"], is_split_into_words=True)
    inside = [at for at, word in enumerate(encoded.word_ids()) if word is not None]
    return encoded["input_ids"][: inside[0]], encoded["input_ids"][inside[-1] + 1 :]


def _word_pieces(tokenizer: Any, sentences: list[list[str]]) -> Iterator[list[list[int]]]:
    # Tokenizers drop some words whole, such as a zero-width space, yet those need a tag too.
    unknown = tokenizer.pad_token_id if tokenizer.unk_token_id is None else tokenizer.unk_token_id
    filled = [words for words in sentences if words]
    for start in range(0, len(filled), CHUNK_ROWS):
        chunk = filled[start : start + CHUNK_ROWS]
        encoded = tokenizer(
            chunk, is_split_into_words=True, add_special_tokens=False, verbose=False
        )
        for number, sentence in enumerate(chunk):
            words: list[list[int]] = [[] for _ in sentence]
            tokens = encoded["input_ids"][number]
            for token, word in zip(tokens, encoded.word_ids(number), strict=True):
                words[word].append(token)
            yield [pieces or [unknown] for pieces in words]


def _windows(words: list[list[int]], room: int) -> Iterator[list[list[int]]]:
    """Windows of about equal size, so that the last words are not left without context."""
    total = sum(map(len, words))
    aim = total / -(-total // room)
    window: list[list[int]] = []
    used = 0
    for pieces in words:
        if used + len(pieces) > room or used >= aim:
            yield window
            window, used = [], 0
        window.append(pieces)
        used += len(pieces)
    yield window


def cached_folder(key: str, fill: Callable[[Path], None]) -> Path:
    """The folder for `key`, filled now unless it was before.

    It gets its name only when it is whole, so a kill leaves nothing that looks finished.
    """
    folder = cache_folder() / "tokens" / key
    if folder.is_dir():
        return folder
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    fill(partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise InputError(
            f"Cannot write the token cache in {folder.parent}: {error.strerror or error}. "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from error
    return folder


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
    revisions: dict[str, str]
    """The commits of those that came from the hub, by flag."""
    writes: bool = False
    are_chats: bool = False


@dataclass(frozen=True)
class Facts:
    """What only transformers can tell. It is cached too, which saves importing it again."""

    max_length: int
    pad_id: int
    pad_left: bool
    vocabulary: int
    learning_rates: list[float]
    writing: dict[str, Any] | None


def request_for(flags: PretrainedFlags, tags: bool) -> Request:
    """Downloads the model and the tokenizer, if need be."""
    name, revisions = flags.model_name_or_path, dict(flags.revisions)
    model = pretrained.fetch_model(local_folder(name), revisions)
    other = local_folder(flags.preprocessor)
    return Request(
        model=model,
        model_name=name,
        tokenizer=pretrained.fetch_tokenizer(other, revisions) if other else model,
        tokenizer_name=flags.preprocessor or name,
        tags=tags,
        max_length=flags.max_length,
        trust_remote_code=flags.trust_remote_code,
        revisions=revisions,
    )


def tokenise(request: Request, inputs: dict[str, list[list[Any]]]) -> tuple[Path, Facts]:
    """A cached folder with the tokenizer and the tokens of each part, given as its columns."""
    libraries = [CACHE_FORMAT, version("transformers"), version("tokenizers")]
    options = [
        request.tags,
        request.writes,
        request.are_chats,
        request.max_length,
        request.trust_remote_code,
    ]
    files = [request.model / "config.json", *pretrained.small_files(request.tokenizer)]
    key = _digest([libraries, options, inputs], files)
    folder = cached_folder(key, lambda new: _fill(new, request, inputs))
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


def _digest(values: list[Any], files: list[Path]) -> str:
    digest = hashlib.sha256(json.dumps(values).encode())
    for path in files:
        digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:32]


def _fill(folder: Path, request: Request, inputs: dict[str, list[list[Any]]]) -> None:
    tags, trust = request.tags, request.trust_remote_code
    config = pretrained.load_config(request.model, request.model_name, tags, trust, request.writes)
    tokenizer = pretrained.load_tokenizer(request.tokenizer, request.tokenizer_name, tags, trust)
    max_length = _max_length(request, config, tokenizer, columns=len(next(iter(inputs.values()))))
    # Padding on the left would shift the positions of most models. XLNet reads the last column.
    pad_left = getattr(config, "summary_type", None) == "last"
    tokenizer.padding_side = "left" if pad_left else "right"
    tokenizer.model_max_length = max_length
    prompter = None
    if request.writes:
        start = pretrained.decoder_start(config, request.model_name)
        prompter = Prompter(tokenizer, request.are_chats, start, max_length)
    tokenizer.save_pretrained(folder / TOKENIZER_FOLDER)
    with pretrained.quiet_transformers():
        for stem, columns in inputs.items():
            if prompter:
                sequences = prompter.encode(joined_prompts(columns[:-1]), columns[-1])
            elif tags:
                sequences = encode_words(tokenizer, columns[0], max_length)
            else:
                sequences = encode_texts(tokenizer, columns, max_length)
            sequences.write(tokens_file(folder, stem))
    rates = list(pretrained.learning_rates(config, request.writes))
    writing = prompter.writing().model_dump() if prompter else None
    facts = Facts(max_length, tokenizer.pad_token_id, pad_left, len(tokenizer), rates, writing)
    (folder / FACTS_FILE).write_text(json.dumps(asdict(facts)))


@about_flag("max_length")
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
