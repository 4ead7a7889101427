"""Models that write: what `generate` changes in training, judging and predicting."""
