"""Hugging Face models for text and tags. Importing this package loads nothing."""
