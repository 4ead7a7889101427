"""Trains every point of some real spaces once, so that a sampler can be scored by looking them up.

python benchmarks/tabulated.py [NAME ...]

Each is a grid search with no pruning, in a folder of build/tabulated. Run again, it resumes.
"""

import sys

import numpy as np
import pandas as pd
from ray import tune
from workloads import TABULATED, public

import tuneyard
from tuneyard.trainables.auto import AutoTrainable
from tuneyard.trainables.keras import KerasTrainable
from tuneyard.trainables.transformer import TaggerTrainable, TransformerTrainable

MOST_ROWS = 2000
TARGETS = {
    "concrete": "strength",
    "credit_g": "class",
    "hr_analytics": "target",
    "online_shoppers": "Revenue",
    "students_dropout": "Target",
}
TREES = {
    "eta": [0.01, 0.02, 0.05, 0.1, 0.25],
    "num_leaves": [4, 10, 25, 64],
    "min_data_in_leaf": [2, 8, 30, 100],
    "feature_fraction": [0.2, 0.5, 1.0],
    "extra_trees": [False, True],
    "family": ["lightgbm"],
}
MLP = {
    "layers": [[64], [64, 64], [128, 128]],
    "batch_size": [64, 256],
    "scaling": ["standard", "quantile"],
    "dropout": [0, 0.2, 0.5],
    "weight_decay": [1e-3, 0.3],
    "lr": [2e-4, 6e-4, 2e-3, 6e-3, 2e-2],
    "optimizer": ["AdamW"],
}
BERT = {
    "lr": np.geomspace(3e-5, 5e-3, 12).round(6).tolist(),
    "batch_size": [8, 16, 32],
    "warmup": [0, 0.1, 0.3],
}
BERT_TINY = {"model_name_or_path": "google/bert_uncased_L-2_H-128_A-2"}


def table(name, file):
    rows = pd.read_csv(public(f"tabarena/{name}.csv"), nrows=MOST_ROWS)
    # These columns mix numbers with words.
    rows = rows.drop(columns=["experience", "last_new_job", "VisitorType"], errors="ignore")
    rows.to_csv(data := file.with_suffix(".csv"), index=False)
    task = "regression" if name == "concrete" else "classification"
    return {"data": str(data), "target": TARGETS[name], "task": task}


def sentences(name, file):
    if name == "banking77":
        rows = pd.read_csv(public("banking77/train.csv")).rename(columns={"category": "label"})
        rows = rows[rows["label"].isin(rows["label"].unique()[:12])].sample(600, random_state=0)
    else:
        rows = pd.read_csv(public("nusax/english/train.csv"))
    rows.to_csv(data := file.with_suffix(".csv"), index=False)
    return BERT_TINY | {"data": str(data), "first_sequence": "text", "label": "label", "stop": 6}


def entities(name, file):
    tagged = public("wnut17/train.conll").read_text().replace("\n\t\n", "\n\n").split("\n\n")
    chosen = [sentence for sentence in tagged if "\tB-" in sentence][:500]
    (data := file.with_suffix(".conll")).write_text("\n\n".join(chosen))
    return BERT_TINY | {"data": str(data), "stop": 9}


SEARCHES = {
    **{
        f"lightgbm-{name}": (AutoTrainable, TREES, table, {"stop": 150, "patience": 6, "cv": 1})
        for name in TARGETS
    },
    **{
        f"mlp-{name}": (KerasTrainable, MLP, table, {"stop": 100, "patience": 20})
        for name in TARGETS
    },
    "bert-banking77": (TransformerTrainable, BERT, sentences, {}),
    "bert-nusax": (TransformerTrainable, BERT, sentences, {}),
    "bert-wnut17": (TaggerTrainable, BERT, entities, {}),
}


def main():
    for name in sys.argv[1:] or SEARCHES:
        trainable, grid, rows, flags = SEARCHES[name]
        if (TABULATED / name).exists():
            tuneyard.search(resume=str(TABULATED / name))
            continue
        TABULATED.mkdir(parents=True, exist_ok=True)
        flags = flags | rows(name.split("-")[1], TABULATED / f"{name}-rows")
        space = tuneyard.SearchSpace(trainable, {n: tune.grid_search(v) for n, v in grid.items()})
        tuneyard.search(space, output=str(TABULATED / name), mlflow="off", dashboard=False, **flags)


if __name__ == "__main__":
    main()
