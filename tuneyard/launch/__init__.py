"""Sends searches and their results elsewhere."""
