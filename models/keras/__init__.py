"""Keras models for tables. `backend`, `files`, `model` and `settings` load without Keras."""
