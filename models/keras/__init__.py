"""Keras models for tables. `model`, `settings` and `quiet` load without TensorFlow."""
