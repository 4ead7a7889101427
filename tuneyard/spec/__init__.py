"""Flags, a space and user code become one checked `SearchSpec`."""
