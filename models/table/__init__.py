"""What all models of tables share: folds, ensembles, refits and predicting from raw rows."""
