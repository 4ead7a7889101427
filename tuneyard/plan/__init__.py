"""Turns a space and flags into a checked spec, before Ray starts or a folder is made."""
