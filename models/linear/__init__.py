"""Linear and kernel models, as learners of `auto`."""
