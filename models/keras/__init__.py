"""Keras models for tables. What `family`, `files` and `mlp` import at the top needs no Keras."""
