"""Reads CoNLL files: a word and its tags on each line, and a blank line after each sentence."""

import re
from collections import Counter
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from tuneyard.core.flags import ReadFlags
from tuneyard.data.reading import Table, read_table
from tuneyard.data.reading.formats import read_whole, refusing_damage
from tuneyard.data.reading.limits import check_limits
from tuneyard.data.reading.lines import find_encoding, given_separator, line_blocks
from tuneyard.data.reading.source import Source, locate
from tuneyard.errors import InputError

WORDS, TAGS = "tokens", "tags"
WORD_NAMES = ("tokens", "words", "token", "word", "form")
TAG_NAMES = ("tags", "ner_tags", "labels", "tag", "label", "ner", "upos")
CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
# The unit of a table whose rows are sentences with a word on each line from there on.
UNIT = "sentence at line"

_TABLE_ENDINGS = (
    *(".csv", ".xlsx", ".json", ".jsonl", ".ndjson", ".parquet", ".pq"),
    *(".feather", ".arrow", ".p", ".pkl", ".pickle"),
)

# Words may hold commas and semicolons, so only the last one separates.
_SEPARATORS = {"\t": "\t+", " ": "[ \t]+", ";": ";(?=[^;]+$)", ",": ",(?=[^,]+$)"}

Line = tuple[int, list[str]]


def read_sentences(path: str | Path, flags: ReadFlags, predicting: bool = False) -> Table:
    """One row for each sentence, from CoNLL or from any table whose cells are lists.

    When `predicting`, a table's empty rows keep their places.
    """
    source = replace(locate(path), predicting=predicting)
    with refusing_damage(source):
        with source.open() as stream:
            is_json = stream.read(64).lstrip(b"\xef\xbb\xbf \r\n").startswith((b'{"', b'[{"'))
        is_table = is_json or source.ending in _TABLE_ENDINGS
        if not is_table and (sentences := _read_conll(source, flags)):
            return sentences
    return read_whole(source, flags) if predicting else read_table(path, flags)


def _read_conll(source: Source, flags: ReadFlags) -> Table | None:
    """None for a table that has a whole sentence in each row."""
    notes: list[str] = []
    check_limits(source, has_lines=True)
    encoding = find_encoding(source, flags.encoding, notes)
    lines = [line for block in line_blocks(source, encoding) for line in block]
    sentences = _sentences(lines, _separator(lines, flags))
    if not sentences:
        raise InputError(f"{source.name} has no words.")
    rows = [cells for _, cells in chain(*sentences)]
    if sum(sum(" " in cell for cell in cells) > 1 for cells in rows) > len(rows) / 2:
        return None  # A word may hold a space, but its tag does not.
    names = _column_names(sentences, source.name, flags)
    if names == CONLLU:  # Ranges such as 1-2 and empty nodes such as 1.1 are not words.
        sentences = [[line for line in lines if line[1][0].isdigit()] for lines in sentences]
    sentences = [sentence for sentence in sentences if sentence]
    for number, cells in chain(*sentences):
        if len(cells) != len(names):
            raise InputError(
                f"{source.name} line {number} has {len(cells)} columns "
                f'("{lines[number - 1].strip()[:60]}"), and the other lines have '
                f"{len(names)}. Give each word its tag, on a line of its own."
            )
    columns = {
        name: [[cells[at] for _, cells in sentence] for sentence in sentences]
        for at, name in enumerate(names)
    }
    first_lines = np.array([sentence[0][0] for sentence in sentences])
    return Table(pd.DataFrame(columns), source.name, notes, first_lines, UNIT)


def _separator(lines: list[str], flags: ReadFlags) -> str:
    """A pattern. Between tabs a word may hold spaces; a no-break space never separates."""
    if flags.sep:
        return f"(?:{re.escape(given_separator(flags.sep))})+"
    filled = [line.strip() for line in lines if line.strip()]
    for mark, pattern in _SEPARATORS.items():
        if sum(mark in line for line in filled) > len(filled) / 2:
            return pattern
    return _SEPARATORS[" "]


def _sentences(lines: list[str], separator: str) -> list[list[Line]]:
    split = re.compile(separator).split
    sentences: list[list[Line]] = [[]]
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.startswith("-DOCSTART-"):
            sentences.append([])
        elif sentences[-1] or not _is_comment(line, separator):
            sentences[-1].append((number, [cell.strip(" ") for cell in split(line.strip(" \t"))]))
    rows = [cells for _, cells in chain(*sentences)]
    # A quotation mark is a word in CoNLL, unless a spreadsheet has put them round every cell.
    if all(len(cell) > 1 and cell[0] == cell[-1] == '"' for cells in rows for cell in cells):
        for cells in rows:
            cells[:] = [cell[1:-1].replace('""', '"') for cell in cells]
    return [sentence for sentence in sentences if sentence]


def _is_comment(line: str, separator: str) -> bool:
    """A sentence may also begin with the word # or a hashtag."""
    if separator == "\t+":
        return line.startswith("# ") and not line[1:].lstrip(" ").startswith("\t")
    return bool(re.match(r"# ?[\w.]+ = |# id [^ ]+\s+\w+=|# id [^ ]{8,}\s*$", line))


def _column_names(sentences: list[list[Line]], file: str, flags: ReadFlags) -> list[str]:
    """Takes the header out of `sentences`, if there is one."""
    widths = Counter(len(cells) for _, cells in chain(*sentences))
    width = widths.most_common(1)[0][0]
    first = sentences[0][0][1]
    folded = {cell.casefold() for cell in first}
    has_header = len(first) == width and folded & set(WORD_NAMES) and folded & set(TAG_NAMES)
    if has_header or first == flags.columns:
        del sentences[0][0]
    if flags.columns:
        if len(flags.columns) != width:
            raise InputError(
                f"--columns names {len(flags.columns)} columns, but {file} has {width}. "
                "Name them all.",
                flag="columns",
            )
        return flags.columns
    if has_header:
        return first
    if width == len(CONLLU) and first[0][:1].isdigit():
        return CONLLU
    # The first column may hold the words' numbers, as in WikiNEuRal.
    is_numbered = all(cells[0].isdecimal() for _, cells in chain(*sentences))
    start = ["id", WORDS] if width > 1 and is_numbered else [WORDS]
    return [*start, *(f"column_{at}" for at in range(len(start) + 1, width)), TAGS][:width]


def where_word(table: Table, row: int, word: int) -> str:
    if table.unit == UNIT and table.lines is not None:
        return f"{table.name} line {table.lines[row] + word}"
    return f"{table.where(row)}, word {word + 1}"
