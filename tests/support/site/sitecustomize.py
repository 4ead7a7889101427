"""Loaded by the Python processes that tests start, to spare them most of their imports' time."""

import atexit
import gc
import sys

if sys.argv[0].endswith("/ray/dashboard/agent.py"):
    # Its usual port is held by another test's Ray, and a node would wait three seconds for it.
    sys.argv.append("--listen-port=0")

if __name__ == "sitecustomize":  # Not where pytest or a fork runs this file.
    from stand_in import hand_over

    hand_over(__file__)

gc.set_threshold(100_000)
atexit.register(gc.freeze)
