"""Searches that are started elsewhere or in numbers: SageMaker, design tables."""
