"""The estimators beside scikit-learn's boosting, both at their defaults, under cross-validation."""

import time

import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.model_selection import KFold, cross_val_score
from workloads import public

from tuneyard import AutoClassifier, AutoRegressor


def compare(name, rows, scoring, *models):
    X, y = rows.iloc[:, :-1], rows.iloc[:, -1]
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    for model in models:
        began, folds = time.process_time(), KFold(5, shuffle=True, random_state=0)
        errors = -cross_val_score(model, X, y, cv=folds, scoring=scoring, error_score="raise")
        seconds = (time.process_time() - began) / 5
        print(name, model, f"{errors.mean():.4f}", errors.round(4), f"{seconds:.1f} CPU s a fit")


if __name__ == "__main__":
    adult = pd.read_csv(public("adult/adult.data"), header=None, nrows=5000).rename(columns=str)
    compare("adult", adult, "neg_log_loss", AutoClassifier(), HistGradientBoostingClassifier())
    wine = pd.read_csv(public("wine_quality/winequality-red.csv"), sep=";").drop_duplicates()
    rmse = "neg_root_mean_squared_error"
    compare("wine", wine, rmse, AutoRegressor(), HistGradientBoostingRegressor())
