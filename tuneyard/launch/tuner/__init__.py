"""`tuneyard.Tuner` and `tuneyard.run`, which take the places of Ray Tune's."""
