"""The most that a table may hold. Past a limit, reading stops at once."""

ROWS = 50_000_000
"""For a table that is held whole. A file that is streamed may have any number."""
COLUMNS = 20_000
CELL_CHARACTERS = 1_000_000
LINE_CHARACTERS = 16_000_000
UNPACKED_BYTES = 20 * 2**30
CLASSES = 10_000

CHUNK_ROWS = 50_000
"""Not a limit: how many rows are worked on at a time."""
