"""The words of a command line that are not flags."""

from tuneyard.errors import InputError
from tuneyard.store import recent
from tuneyard.store.folder import SearchFolder


def at_most_one(words: tuple[str, ...]) -> str | None:
    if len(words) > 1:
        raise InputError(
            f'"{words[1]}" was not expected. Flags start with --, and a value with spaces needs '
            "quotes."
        )
    return words[0] if words else None


def named_folder(words: tuple[str, ...]) -> SearchFolder:
    """The search that was named, or else the latest."""
    given = at_most_one(words)
    return SearchFolder.find(given) if given else recent.latest()
