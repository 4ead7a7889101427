"""FLAML at its defaults, told the metric: `python flaml_table.py TARGET METRIC SECONDS SEED`."""

import sys

import pandas as pd
from flaml import AutoML
from sklearn import metrics

target, metric, seconds, seed = sys.argv[1:]
train, test = pd.read_csv("train.csv"), pd.read_csv("test.csv")
model = AutoML()
model.fit(
    dataframe=train,
    label=target,
    task="regression" if metric == "rmse" else "classification",
    metric="roc_auc" if metric == "auc" else metric,
    time_budget=int(seconds),
    seed=int(seed),
    n_jobs=2,
    verbose=0,
)
rows, truth = test.drop(columns=target), test[target]
if metric == "auc":
    score = metrics.roc_auc_score(truth, model.predict_proba(rows)[:, 1])
else:
    scorer = metrics.root_mean_squared_error if metric == "rmse" else metrics.accuracy_score
    score = scorer(truth, model.predict(rows))
print("score", score)
print(model.best_estimator)
