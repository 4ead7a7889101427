"""Boosted trees on LightGBM, and forests on scikit-learn."""
