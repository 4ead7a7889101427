"""What every built-in Trainable promises, compared on its weights."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support.running import FORKED_PYTHON

from tuneyard.core.usercode import import_path
from tuneyard.engine.plan import plan_new
from tuneyard.spec.space import find_space, space_names

pytestmark = pytest.mark.slow

KERAS = {"layers": [8, 8], "dropout": 0.2, "weight_decay": 0.01, "batch_size": 64}
TEXT = {"lr": 1e-3, "batch_size": 16}
TREES = {"family": "lightgbm", "eta": 0.3, "bagging_fraction": 0.7, "feature_fraction": 0.7}
TREES |= {"derived": "linear+pairs+arithmetic"}
OTHER = {"lr": 0.02, "batch_size": 32, "weight_decay": 0.1, "num_leaves": 4, "max_leaf_nodes": 4}
OTHER |= {"derived": "means", "knots": 4, "bandwidth": 2}
CASES = ["regression", "classification", "trees", "forest", "linear", "kernel"]
CASES += ["classes", "number", "decoder", "tags"]
WRITERS = ["adapters", "seq2seq"]


@pytest.fixture(scope="module")
def cases(
    tmp_path_factory,
    shop_files,
    reviews_csv,
    names_conll,
    tiny_model,
    tiny_decoder,
    tiny_writers,
    chats_jsonl,
):
    chat, seq2seq = (
        {"data": chats_jsonl, "model_name_or_path": tiny_writers[name]}
        for name in ("chat", "seq2seq")
    )
    reviews = {"data": reviews_csv, "first_sequence": "text", "model_name_or_path": tiny_model}
    searches = {
        "regression": ("a", shop_files | {"target": "rent"}, KERAS),
        "classification": ("b", shop_files | {"target": "band"}, KERAS | {"scaling": "embedding"}),
        "trees": ("auto", {"data": shop_files["data"], "target": "town", "cv": 2}, TREES),
        "forest": ("auto", shop_files | {"target": "rent"}, {"family": "forest"}),
        "linear": ("auto", shop_files | {"target": "town"}, {"family": "linear"}),
        "kernel": ("auto", shop_files | {"target": "rent"}, {"family": "kernel"}),
        "classes": ("text", reviews | {"label": "label"}, TEXT),
        "number": ("text", reviews | {"label": "year", "second_sequence": "reply"}, TEXT),
        "decoder": ("text", reviews | {"label": "label", "model_name_or_path": tiny_decoder}, TEXT),
        "tags": ("tokens", {"data": names_conll, "model_name_or_path": tiny_model}, TEXT),
        "adapters": ("generate", chat, TEXT),
        "seq2seq": ("generate", seq2seq, TEXT | {"lora": 0}),
    }
    found = {}
    for name, (space, flags, config) in searches.items():
        folder = tmp_path_factory.mktemp(name)
        plan = plan_new(find_space(space), flags, folder)
        found[name] = {"folder": str(folder), "config": config, "other": OTHER}
        found[name] |= {"trainable": plan.spec.code.trainable, "metrics": plan.prepared.metrics}
    file = tmp_path_factory.mktemp("cases") / "cases.json"
    file.write_text(json.dumps(list(found.values())))
    # Without a cluster, Ray would look for this machine's outside address.
    env = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    for process in ("first", "second"):
        script = Path(__file__).with_name("run_trials.py")
        subprocess.run([*FORKED_PYTHON, script, process, file], check=True, env=env)
    return found


def result(case, name):
    folder = Path(case["folder"])
    saved = folder / f"{name}-4"
    if trees := sorted(saved.rglob("trees.txt")):
        arrays = {at: np.fromfile(file, np.uint8) for at, file in enumerate(trees)}
    elif archives := [file for file in saved.glob("*.npz") if file.stem != "state"]:
        with np.load(archives[0]) as file:
            arrays = dict(file)
    else:
        arrays = safetensors.numpy.load_file(min(saved.glob("*.safetensors")))
    weights = {key: array.tobytes() for key, array in arrays.items()}
    return weights, json.loads((folder / f"{name}.json").read_text())


def test_every_built_in_trainable_has_a_case(cases):
    built_in = {import_path(find_space(name).trainable) for name in space_names()}
    assert built_in == {case["trainable"] for case in cases.values()}


@pytest.mark.parametrize("name", CASES + WRITERS)
def test_loaded_in_a_new_process_and_continued_equals_never_stopping(cases, name):
    assert result(cases[name], "continued") == result(cases[name], "unbroken")


@pytest.mark.parametrize("name", CASES + WRITERS)
def test_reused_worker_equals_a_new_one(cases, name):
    assert result(cases[name], "reused") == result(cases[name], "unbroken")
    assert result(cases[name], "other")[0] != result(cases[name], "unbroken")[0]


@pytest.mark.parametrize("name", CASES + WRITERS)
def test_epoch_reports_the_metrics_that_were_announced(cases, name):
    assert set(result(cases[name], "unbroken")[1]) == {"epoch", *cases[name]["metrics"]}


@pytest.mark.parametrize("name", CASES)
def test_summary_of_predictions_agrees_with_the_validation_scores(cases, name):
    scores = result(cases[name], "unbroken")[1]
    fit = json.loads((Path(cases[name]["folder"]) / "unbroken-fit.json").read_text())
    if "val_mae" in scores:
        (target,) = fit["targets"]
        assert np.abs(target["residual"]).mean() == pytest.approx(scores["val_mae"], rel=1e-3)
    else:
        right = np.trace(fit["counts"]) / np.sum(fit["counts"])
        assert right == pytest.approx(scores["val_accuracy"])
