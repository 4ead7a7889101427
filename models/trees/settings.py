"""The hyperparameters of boosted trees and of forests, under their libraries' names."""

from tuneyard.models.settings import COUNT, NOT_NEGATIVE, Settings, is_count, number, switch

TREES = "trees.txt"
"""LightGBM's text format. Further targets are in trees-1.txt and so on."""
FOREST = "forest.npz"

_SHARE = number("a number above 0, and at most 1", lambda value: 0 < value <= 1)
_SEVERAL = number("a whole number from 2 to 65,536", lambda n: is_count(n) and 1 < n <= 2**16, int)

TREE_SETTINGS = Settings(
    eta=(0.1, _SHARE),
    num_leaves=(31, _SEVERAL),
    min_data_in_leaf=(20, COUNT),
    feature_fraction=(1.0, _SHARE),
    bagging_fraction=(1.0, _SHARE),
    lambda_l2=(0.0, NOT_NEGATIVE),
    max_bin=(255, _SEVERAL),
    extra_trees=(False, switch),
)
FOREST_SETTINGS = Settings(max_features=(0.7, _SHARE), max_leaf_nodes=(1024, _SEVERAL))
