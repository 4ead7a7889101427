"""`tuneyard.hyperparameter_search`: a search of any Hugging Face `Trainer`."""
