"""The program: picks the command, and turns its outcome into an exit status."""

import os
import signal
import sys

from tuneyard.core.process import catching_signals, check_no_library_is_hidden, command, short_lived
from tuneyard.errors import TELL_FLAG, InputError, TuneyardError


def main() -> None:
    with short_lived():
        sys.exit(run(sys.argv[1:]))


def run(argv: list[str]) -> int:
    try:
        # Before the imports, which take long enough for a signal to arrive.
        with catching_signals():
            check_no_library_is_hidden()
            _dispatch(argv)
    except TuneyardError as error:
        from tuneyard.report.terminal import Terminal

        message = str(error)
        if (lead := os.environ.get(TELL_FLAG)) and isinstance(error, InputError) and error.flag:
            print(lead + error.flag, file=sys.stderr)
            message = error.message
        Terminal(stderr=True).say(f"Error: {message}", "red")
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as interrupt:
        if not getattr(interrupt, "explained", False):
            print(f"\nInterrupted. To try again:\n  {command(*argv)}", file=sys.stderr)
        return 128 + getattr(interrupt, "number", signal.SIGINT)
    except BrokenPipeError:
        # The reader, `head` say, has seen enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


def _dispatch(argv: list[str]) -> None:
    from tuneyard.cli import exports, folders, machine, searching, steering  # noqa: F401 (They register.)
    from tuneyard.cli.arguments import COMMANDS, call, print_help

    name = argv[0] if argv and argv[0] in COMMANDS else None
    if not argv or argv == ["help"] or {"--help", "-h"} & set(argv):
        print_help(name)
    elif name:
        call(COMMANDS[name].run, argv[1:])
    else:
        call(searching.search, argv)
