"""Finds a text file's encoding, and gives its lines."""

import codecs
import io
import re
from collections.abc import Iterator

from tuneyard.data import limits
from tuneyard.data.reading.source import Source
from tuneyard.errors import InputError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_BLOCK = 2**22
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19]")


def find_encoding(source: Source, given: str | None, notes: list[str]) -> str:
    """An encoding that decodes the whole file, so that no late line fails a stream halfway."""
    with source.open() as stream:
        head = stream.read(4096)
    known = given or _marked(head)
    if not known and len(_CONTROL.findall(head)) > len(head) / 50:
        raise InputError(
            f"{source.name} is not a text file. Give it the ending of its format, such as "
            ".xlsx, .parquet, .feather or, for a pickled DataFrame, .pkl."
        )
    try:
        "".encode(known or "utf-8")
    except LookupError:
        raise InputError(f'--encoding "{given}" is unknown. Try utf-8 or cp1252.') from None
    fault = _first_fault(source, known or "utf-8")
    if fault is None:
        return known or "utf-8"
    line, block = fault
    if not known and (guess := _legacy(source, block)):
        notes.append(
            f"{source.name} line {line} is not UTF-8, so the file was read as {guess}. "
            "If its letters look wrong, set --encoding."
        )
        return guess
    raise InputError(
        f"{source.name} line {line} is not valid {known or 'UTF-8, unlike other lines'}. "
        "Save the file as UTF-8, or name its encoding with --encoding."
    )


def _marked(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 5 and min(even, odd) < len(head) / 100:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _first_fault(source: Source, encoding: str) -> tuple[int, bytes] | None:
    """The first line that does not decode, and the bytes around it."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line, size = 1, 0
    with source.open() as stream:
        while True:
            block = stream.read(_BLOCK)
            source.check_size(size := size + len(block))
            try:
                decoder.decode(block, final=not block)
            except UnicodeError as error:
                return line + block.count(b"\n", 0, getattr(error, "start", 0)), block
            if not block:
                return None
            line += block.count(b"\n")


def _legacy(source: Source, block: bytes) -> str | None:
    """The older encoding of a file that is not UTF-8; None if it is UTF-8 with some damage."""
    text = block.decode("utf-8", "replace")
    if len(re.findall("[^\0-\x7f\ufffd]", text)) >= text.count("\ufffd"):
        return None
    candidates = ["cp1252", "latin-1"]
    # Western languages have an accent here and there. Other scripts have whole words of them.
    if len(b"".join(re.findall(rb"[\x80-\xff]{3,}", block))) * 2 > text.count("\ufffd"):
        from charset_normalizer import from_bytes

        if best := from_bytes(block[: block.rfind(b"\n") + 1] or block).best():
            candidates.insert(0, best.encoding)
    return next(name for name in candidates if _first_fault(source, name) is None)


def line_blocks(source: Source, encoding: str) -> Iterator[list[str]]:
    """The file's lines, some megabytes at a time, without their endings."""
    with io.TextIOWrapper(source.open(), encoding=encoding) as stream:
        count = 0
        while text := stream.read(_BLOCK):
            text += stream.readline(limits.LINE_CHARACTERS + 1)
            # A byte-order mark in the middle comes from joining files; Ctrl-Z from DOS.
            text = text.replace("\n\ufeff", "\n").removeprefix("\ufeff").removesuffix("\x1a")
            lines = text.removesuffix("\n").split("\n")
            count += len(lines)
            if len(lines[-1]) > limits.LINE_CHARACTERS:
                raise InputError(
                    f"{source.name} line {count} is longer than the limit of "
                    f"{limits.LINE_CHARACTERS:,} characters. Check that the file is a table."
                )
            yield lines
