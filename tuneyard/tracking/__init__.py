"""Mirrors a search folder into MLflow."""
