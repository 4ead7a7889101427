"""What to search, and on which schedule. Every module here with a `SPACE` is a command."""
