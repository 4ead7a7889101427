"""The path by which space files copied from the first release import `SearchSpace`."""

from tuneyard.spec.space import SearchSpace

__all__ = ["SearchSpace"]
