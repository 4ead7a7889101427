"""A sibling of walk.py, imported inside a hook."""

import random

import numpy as np


def drift():
    return 0.02 * np.random.normal() + 0.01 * random.random()
