"""Text and tagged words: read, check and tokenise once for all trials."""
