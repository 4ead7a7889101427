"""Keeps the tokens and passwords that a user's code refers to out of the files that we write."""

import logging
import os
import pickle
import pickletools
import re
from itertools import pairwise
from pathlib import Path

_VARIABLE = re.compile(r"(?i).*((TOKEN|KEY)=[\w./+=-]{16,}|(SECRET|PASSWORD)=.{12,})")
"""Matches NAME=VALUE. A tokenizer's EOS_TOKEN, such as <|endoftext|>, is no credential."""
_HUB_TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}")
_WRITTEN_KEY = re.compile(
    r"PRIVATE KEY-----|(secret|password|token|(api|access|private)_?key)"
    r"""["']? *[:=] *["']?[\w/+-]{12,}""",
    re.IGNORECASE,
)
_LARGEST_KEY_FILE = 20_000
_PLACEHOLDER = re.compile(r"<credential (\S+?)>")


def masked(text: str) -> str:
    """The text with each credential replaced by the name of its environment variable."""
    for name, value in os.environ.items():
        if _VARIABLE.fullmatch(f"{name}={value}") and not _VARIABLE.fullmatch(value):
            text = text.replace(value, f"<credential {name}>")
    return _HUB_TOKEN.sub("<credential HF_TOKEN>", text)


def holds_credential(file: Path) -> bool:
    """Whether it looks like a file of keys, or like settings with one. Data is larger."""
    if file.suffix == ".py" or file.stat().st_size > _LARGEST_KEY_FILE:
        return False
    text = file.read_text(errors="replace")
    return masked(text) != text or bool(_WRITTEN_KEY.search(text))


def is_masked(text: str) -> bool:
    return bool(_PLACEHOLDER.search(text))


def masked_pickle(content: bytes) -> bytes:
    """The pickle without credentials. As it is loaded, it takes them from the environment."""
    if masked(whole := content.decode("latin-1")) == whole:
        return content
    pieces = []
    for (opcode, value, start), (_, _, end) in pairwise(pickletools.genops(content)):
        if "UNICODE" in opcode.name and (text := masked(str(value))) != value:
            data = text.encode(errors="surrogatepass")
            pieces += [pickle.GLOBAL, f"{__name__}\nunmasked\n".encode(), pickle.BINUNICODE8]
            pieces += [len(data).to_bytes(8, "little"), data, pickle.TUPLE1, pickle.REDUCE]
        elif opcode.name != "FRAME":  # Frames are optional, and their lengths would be wrong.
            pieces.append(content[start:end])
    return b"".join([*pieces, pickle.STOP])


def unmasked(text: str) -> str | None:
    """None for a lone credential that is not set. Pickles name this function, so it cannot move."""
    for name in set(_PLACEHOLDER.findall(text)) - os.environ.keys():
        logging.getLogger(__name__).warning(
            f"Your code refers to a credential, which was not stored. If it needs it, set {name}."
        )
    return _PLACEHOLDER.sub(lambda found: os.environ.get(found[1], ""), text) or None
