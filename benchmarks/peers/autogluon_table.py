"""AutoGluon's best preset for a CPU: `python autogluon_table.py TARGET METRIC SECONDS`."""

import sys

import pandas as pd
from autogluon.tabular import TabularPredictor

target, metric, seconds = sys.argv[1:]
train, test = pd.read_csv("train.csv"), pd.read_csv("test.csv")
task, told = {
    "auc": ("binary", "roc_auc"),
    "loss": ("multiclass", "log_loss"),
    "rmse": ("regression", "root_mean_squared_error"),
}[metric]
model = TabularPredictor(target, problem_type=task, eval_metric=told).fit(
    train,
    presets="best_quality_v150",
    time_limit=int(seconds),
    num_bag_folds=5,
    # On two cores, this fits more models than the default, a Ray task for each fold.
    ag_args_ensemble={"fold_fitting_strategy": "sequential_local"},
)
score = model.evaluate(test, auxiliary_metrics=False)[told]
print("error", 1 - score if metric == "auc" else -score)
