"""Runs any program as a trial. Each line that it prints with the ranked metric is an epoch."""

import json
import os
import pty
import shutil
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

import psutil

from tuneyard.core.domains import unflatten
from tuneyard.core.family import Config, Progress, TrialContext
from tuneyard.core.script import Script
from tuneyard.engine import faults
from tuneyard.engine.adapters import SelfSavingAdapter
from tuneyard.engine.printed import EpochReader, shown_lines
from tuneyard.store.trial_files import listing

_LONGEST_SAVE = 60
_GRACE_SECONDS = 5
"""Between SIGTERM and SIGKILL."""

_WATCHDOG = 'exec 3<&0; (read _ <&3; kill -s KILL -- "-$0") &'
"""Ends the process group `$0` when its input closes, which it does even if the worker is killed."""


class ScriptAdapter(SelfSavingAdapter):
    """The program is never made to wait, so its checkpoint is copied while it computes."""

    def __init__(self, code: Script, config: Config, context: TrialContext, logdir: str) -> None:
        super().__init__(code, config, context, logdir)
        self._live = self._work / "checkpoint"
        """The folder that `{checkpoint}` names."""
        self._rows: SimpleQueue[tuple[float, dict[str, Any]] | Exception | None] = SimpleQueue()
        self._printed = self._taken = 0
        self._last_lines: deque[str] = deque(maxlen=20)
        self._exited = threading.Event()
        self._first: dict[str, Any] | None = None
        self._row: dict[str, Any] = {}
        self._repeats, self._printed_at = 0, time.time()
        self._process: subprocess.Popen | None = None

    def train(self, epoch: int, progress: Progress) -> Mapping[str, Any] | None:
        process = self._process = self._process or self._start()
        while printed := self._rows.get():
            if isinstance(printed, Exception):
                raise printed
            self._taken += 1
            before, (self._printed_at, self._row) = self._printed_at, printed
            if not self._is_repeat(self._row):
                self._copy_checkpoint(epoch, before)
                return self._row
        self._check_exit(process.wait())
        if self._row:  # It may have saved only after its last line.
            self._copy_checkpoint(epoch - 1, 0)
        return None

    def _start(self) -> subprocess.Popen:
        if self._latest.exists():
            shutil.copytree(self._latest, self._live)
        self._live.mkdir(exist_ok=True)
        self._copied, self._missed = listing(self._live), False
        # Most languages hold back their output in a pipe, but not on a terminal.
        ours, theirs = pty.openpty()
        output = os.fdopen(ours, "rb")
        try:
            process = subprocess.Popen(
                self._code.arguments(self._values()),
                cwd=self._code.folder,
                stdin=subprocess.DEVNULL,
                stdout=theirs,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            output.close()
            raise faults.TrialFault(f"The command could not be started: {error}") from None
        finally:
            os.close(theirs)
        watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, str(process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        readers = [_spawn(self._read_metrics, output), _spawn(self._read_errors, process.stderr)]
        _spawn(self._await_exit, process, watchdog, readers)
        self._open.callback(self._stop, process)
        return process

    def _values(self) -> dict[str, Any]:
        """What each placeholder stands for."""
        settings, file = self._code.settings(self._config), self._work / "config.json"
        nested = unflatten({name.replace(".", "/"): one for name, one in settings.items()})
        if "config" in self._code.placeholders:
            file.write_text(json.dumps(nested, indent=2))
        own = {"checkpoint": str(self._live), "config": str(file), "trial_dir": self._logdir}
        return own | {"seed": self._context.seed, "trial": self._context.trial} | settings

    def _lines(self, stream: IO[bytes]) -> Iterator[str]:
        """All go to the trial's log."""
        for line in shown_lines(stream):
            if self._exited.is_set():  # A daemon that the program has started holds the stream.
                return
            print(line, flush=True)
            self._last_lines.append(line[:300])
            yield line

    def _read_errors(self, stream: IO[bytes]) -> None:
        deque(self._lines(stream), maxlen=0)

    def _read_metrics(self, stream: IO[bytes]) -> None:
        reader = EpochReader(self._context.worker.metric, self._context.reads_prose)
        for line in self._lines(stream):
            try:
                if row := reader.read(line):
                    self._printed += 1
                    self._rows.put((time.time(), row))
            except faults.TrialFault as fault:
                self._rows.put(fault)

    def _await_exit(
        self, process: subprocess.Popen, watchdog: subprocess.Popen, readers: list[threading.Thread]
    ) -> None:
        process.wait()
        watchdog.communicate()  # Ends what the program has left running.
        for reader in readers:
            reader.join(_GRACE_SECONDS / 2)
        self._exited.set()
        self._rows.put(None)

    def _stop(self, process: subprocess.Popen) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            if not self._exited.is_set():
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, number)
                self._exited.wait(_GRACE_SECONDS)

    def _check_exit(self, code: int) -> None:
        if code in (-signal.SIGKILL, -signal.SIGTERM):
            raise faults.TrialLost(f"The command was ended by signal {-code}. {self._tail()}")
        if code:
            how = f"exited with code {code}" if code > 0 else f"was ended by signal {-code}"
            raise faults.TrialFault(f"The command {how}. {self._tail()}")

    def no_score(self) -> faults.TrialFault:
        metric = self._context.worker.metric
        return faults.TrialFault(
            f'The command printed no {metric}=NUMBER, {metric}: NUMBER or {{"{metric}": NUMBER}} '
            f"on its standard output. {self._tail()}"
        )

    def _tail(self) -> str:
        return "\n".join(["Its last lines:", *self._last_lines] if self._last_lines else [])

    def _is_repeat(self, row: dict[str, Any]) -> bool:
        """Whether a resumed program is printing an epoch again. It may ignore its checkpoint."""
        if self._first is None:
            self._first = first = self.notes.get("first", row)
            counters = [name for name in ("epoch", "step", "fold") if name in first] or first
            began_anew = self.notes and all(row.get(name) == first[name] for name in counters)
            # With several lines to an epoch, equal counters may also mean that it has gone on.
            moved = any(self.notes.get("last", {}).get(name) != first[name] for name in counters)
            self._repeats = self._latest_epoch if began_anew and (moved or row == first) else 0
        self._repeats -= 1
        return self._repeats >= 0

    def _copy_checkpoint(self, epoch: int, before: float) -> None:
        """Takes the folder as this epoch's if it has changed, and no later epoch is printed yet.

        `before` is when the previous epoch was printed.
        """
        if "checkpoint" not in self._code.placeholders:
            return
        if not self._saved_well_before_printing():
            # It may save just after it prints.
            delay = min(1, (self._printed_at - before) / 4)
            self._exited.wait(self._printed_at + delay - time.time())
        missed, self._missed, copy = self._missed, True, self._work / "new"
        give_up_at = time.monotonic() + _LONGEST_SAVE
        while self._printed == self._taken and time.monotonic() < give_up_at:
            with suppress(FileNotFoundError, shutil.Error, psutil.Error):  # It is still saving.
                files = listing(self._live)
                changed_at = max((at for _, at in files.values()), default=0) / 1e9
                earlier_epochs = missed and changed_at < (before + self._printed_at) / 2
                if files == self._copied or earlier_epochs:
                    self._copied, self._missed = files, False
                    return
                shutil.rmtree(copy, ignore_errors=True)
                shutil.copytree(self._live, copy)
                self._exited.wait(0.01)
                whole = not self._is_writing() and files == listing(self._live)
                if whole and self._printed == self._taken:
                    self._keep(copy, epoch, {"first": self._first, "last": self._row})
                    self._copied, self._missed = files, False
                    return
            time.sleep(0.05)

    def _saved_well_before_printing(self) -> bool:
        new = listing(self._live).items() - self._copied.items()
        return bool(new) and all(at / 1e9 < self._printed_at - 0.02 for _, (_, at) in new)

    def _is_writing(self) -> bool:
        if self._process is None or self._process.poll() is not None:
            return False
        leader = psutil.Process(self._process.pid)
        opened = (file for one in (leader, *leader.children(True)) for file in one.open_files())
        # A file that is open for appending is a log, which stays open.
        writing = (file for file in opened if getattr(file, "mode", "r") == "w")
        return any(Path(file.path).is_relative_to(self._live) for file in writing)


def _spawn(work: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
