"""Every decision of a search, from the spec and the journal. No cluster and no disk."""
