"""Loaded by the Python processes that tests start. It takes a third off their imports' time."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
