"""Keras models for tables. `backend`, `family`, `files` and `model` load without Keras."""
