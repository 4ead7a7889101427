"""Reads, checks, splits and encodes data. No Ray, TensorFlow or torch."""
