"""Keras and Hugging Face models: build, train an epoch, score, save, predict. No Ray."""
