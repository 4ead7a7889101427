"""What a search's results mean: confirmation, importance, the report."""
