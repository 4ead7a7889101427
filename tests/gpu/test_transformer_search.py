"""A real text search on a card. It needs neither MLflow nor TensorFlow."""

import signal

import pytest
from end_to_end.test_kills import kill
from support.running import as_flags, status, tuneyard_run

pytestmark = [pytest.mark.slow, pytest.mark.gpu]


def losses(folder):
    trials = status(folder)["trials"]
    return [row[name] for t in trials for row in t["history"] for name in ("loss", "val_loss")]


def test_a_killed_text_search_ends_as_an_unbroken_one(reviews_csv, tiny_model):
    flags = {"data": reviews_csv, "model_name_or_path": tiny_model, "gpu": 1, "concurrency": 1}
    flags |= {"schedule": "grid", "lr": "[0.0005,0.001,0.002]", "weight_decay": "[0,0.1]"}
    flags |= {"batch_size": 19, "warmup": 0.1, "stop": 4, "checkpoint_freq": 1}
    # In half precision, rounding alone could part the two searches.
    flags |= {"precision": "fp32", "mlflow": "off", "dashboard": "false"}
    start = ["text", *as_flags(flags)]
    whole = tuneyard_run(*start, "--output", "whole")
    assert "without CUDA graphs" not in whole.stdout + whole.stderr

    # In the second trial, whose graphs are reused before the kill and new after it.
    assert kill([*start, "--output", "s"], after_commits=6, delay=0, number=signal.SIGKILL)
    assert len(losses("s")) < 6 * 4 * 2
    tuneyard_run("--resume", "s")
    assert len(losses("s")) == 6 * 4 * 2
    assert losses("s") == pytest.approx(losses("whole"), rel=1e-3)
    tuneyard_run("predict", "s", "--data", reviews_csv, "--output", "out.csv")


@pytest.mark.parametrize(("model", "gpu"), [("chat", 0.5), ("seq2seq", 1)])
def test_a_model_learns_to_write_in_half_precision(chats_jsonl, tiny_writers, model, gpu):
    flags = {"data": chats_jsonl, "model_name_or_path": tiny_writers[model], "gpu": gpu}
    flags |= {"lr": 0.01, "trials": 2, "stop": 6, "mlflow": "off", "dashboard": "false"}
    run = tuneyard_run("generate", *as_flags(flags), "--output", "s")
    assert "uses fp32" not in run.stdout + run.stderr
    found = status("s")
    assert found["best"]["test"]["loss"] < 0.9 * found["baselines"]["untuned model"]["test"]["loss"]
    tuneyard_run("predict", "s", "--data", chats_jsonl, "--output", "out.csv")
