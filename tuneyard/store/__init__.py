"""The search folder: its spec, journal and checkpoints."""
