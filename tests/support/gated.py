"""Runs a search of spaces/placed.py in the background, with its trials held at epoch 5."""

import json
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from support.running import SPACES, program

PLACED = SPACES / "placed.py"


class GatedSearch:
    def __init__(self, process, log):
        self.process, self._log = process, log

    def said(self):
        return " ".join(self._log.with_suffix(".output").read_text().split())

    def places(self):
        file = self._log.with_suffix(".places")
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [json.loads(line) for line in lines]

    def at_gate(self):
        return [place for place in self.places() if place["epoch"] == 5]

    def wait_until(self, condition):
        deadline = time.monotonic() + 180
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.said()
            time.sleep(0.25)  # A condition may read a whole search from S3.

    def finish(self, expect=0):
        self._log.with_suffix(".gate").unlink()
        assert self.process.wait(180) == expect, self.said()


@contextmanager
def gated_search(log: Path, *arguments, **options):
    log.with_suffix(".gate").touch()
    command = program(PLACED, "--log", log, *arguments)
    with (
        log.with_suffix(".output").open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, **options) as process,
    ):
        try:
            yield GatedSearch(process, log)
        finally:
            process.kill()
