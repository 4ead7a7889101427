"""Keeps TensorFlow's start-up messages out of the terminal."""

import os


def quiet_tensorflow() -> None:
    """Call before anything imports TensorFlow or Keras. It imports neither.

    A variable that the user has set is left alone, so `TF_CPP_MIN_LOG_LEVEL=0` shows everything.
    """
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # oneDNN announces itself whatever the log level is.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
