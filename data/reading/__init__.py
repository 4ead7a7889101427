"""The one reader of tables, for training, text files and predicting."""

from tuneyard.data.reading.formats import read_chunks, read_table
from tuneyard.data.reading.source import Table, content_hash

__all__ = ["Table", "content_hash", "read_chunks", "read_table"]
