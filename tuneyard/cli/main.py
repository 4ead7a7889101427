"""The program: picks the command, and turns its outcome into an exit status."""

import os
import signal
import sys

from tuneyard.cli import commands
from tuneyard.cli.arguments import call
from tuneyard.cli.help import print_help
from tuneyard.console.terminal import Terminal
from tuneyard.errors import InputError, TuneyardError


def main() -> None:
    sys.exit(run(sys.argv[1:]))


def run(argv: list[str]) -> int:
    name = argv[0] if argv and argv[0] in commands.BY_NAME else None
    try:
        if not argv or argv == ["help"] or {"--help", "-h"} & set(argv):
            print_help(name)
        elif name:
            call(commands.BY_NAME[name], argv[1:])
        else:
            call(commands.search, argv)
    except TuneyardError as error:
        Terminal(stderr=True).say(f"Error: {error}", "red")
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as interrupt:
        return 128 + getattr(interrupt, "number", signal.SIGINT)
    except BrokenPipeError:
        # The reader, `head` say, has seen enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0
