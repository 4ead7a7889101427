"""What a command is, and the words that commands share."""

from collections.abc import Callable
from dataclasses import dataclass

from tuneyard.core.flags import Flags
from tuneyard.errors import InputError
from tuneyard.store.folder import SearchFolder, latest

Run = Callable[..., None]


@dataclass(frozen=True)
class Command:
    run: Run
    """It takes `*words, **flags`, and imports what it needs. Its docstring is its help."""
    usage: str
    flags: type[Flags] = Flags


COMMANDS: dict[str, Command] = {}


def register(usage: str, flags: type[Flags] = Flags) -> Callable[[Run], Run]:
    """Makes a function the command of its name."""

    def add(run: Run) -> Run:
        COMMANDS[run.__name__] = Command(run, usage, flags)
        return run

    return add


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
    return SearchFolder.find(given) if given else latest()
