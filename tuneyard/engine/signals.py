"""Turns Ctrl-C, SIGTERM and a closed terminal into one exception, raised once."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SIGNALS = [signal.SIGINT, signal.SIGTERM]
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
    _SIGNALS.append(signal.SIGHUP)


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number
        self.explained = False
        """Whether the user has been told how to go on."""


class Signals:
    """Raises `Interrupted` where the program stands, or holds it until `check` is called."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._holding = False

    def install(self) -> None:
        """Ray puts in its own handlers when it starts and when it tunes. Call this after each."""
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                signal.signal(number, self._handle)

    def _handle(self, number: int, frame: Any) -> None:
        # A second signal must not cut short the clean-up after the first.
        if self.received is None:
            self.received = number
            if not self._holding:
                raise Interrupted(number)

    @contextmanager
    def held(self) -> Iterator[None]:
        """For Ray's native code, which would turn the exception into something else."""
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
            self.install()

    def check(self) -> None:
        if self.received is not None:
            raise Interrupted(self.received)


@contextmanager
def catching_signals() -> Iterator[Signals]:
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    signals = Signals()
    signals.install()
    try:
        yield signals
    except Exception:
        signals.check()  # An import that is cut short may raise an error of its own.
        raise
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
