"""Holds a trial until the test lets it through. The host's /tmp/gate has the first number held."""

import time
from pathlib import Path

GATE = Path("/tmp/gate")


def wait(trial):
    def is_held():
        return GATE.exists() and trial >= int(GATE.read_text())

    if is_held():
        with GATE.with_name("arrivals").open("a") as arrivals:
            print(trial, file=arrivals)
    while is_held():
        time.sleep(0.2)
