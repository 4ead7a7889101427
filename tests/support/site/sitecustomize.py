"""Loaded by the Python processes that tests start, to spare them most of their imports' time."""

import atexit
import gc

if __name__ == "sitecustomize":
    from stand_in import hand_over

    hand_over(__file__)

gc.set_threshold(100_000)
atexit.register(gc.freeze)
