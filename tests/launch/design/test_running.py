import io
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest
from support.running import status, tuneyard_run

from tuneyard.cli.main import run as main
from tuneyard.core.s3 import place
from tuneyard.decisions.controller import Controller
from tuneyard.store.folder import SearchFolder

pytestmark = pytest.mark.slow


def test_four_rows_on_two_nodes_and_s3_and_a_second_run_redoes_nothing(
    table, two_nodes, bucket, s3_endpoint, tmp_path
):
    rows = [{"dataset_size": size, "num_nodes": nodes} for size in (60, 160) for nodes in (1, 2)]
    file = table(*(row | {"s3_bucket": bucket, "epochs": 2, "lr": 0.005} for row in rows))
    arguments = ["design", file, "--address", two_nodes.address, "--gpu=0", "--mlflow=off"]
    env = two_nodes.env | {"AWS_ENDPOINT_URL": s3_endpoint, "XDG_CACHE_HOME": str(tmp_path / "c")}

    def tokenised():
        made = (path.name.partition(".")[0] for path in Path("c").rglob("*.tokens.npz"))
        return sorted(name for name in made if name != "none")

    def objects():
        return {info.path: info.mtime_ns for info in place(bucket).listing(True) if info.is_file}

    tuneyard_run(*arguments, env=env)
    assert tokenised() == ["test", "train", "train", "val", "val"]
    staged = place(bucket) / "datasets" / "reviews"
    for part in ("60/train", "60/val", "160/train", "160/val", "test"):
        assert (staged / part / "state.json").is_file()

    written = Path("results/plan/results.csv").read_text()
    results = pd.read_csv(io.StringIO(written))
    assert results.state.tolist() == ["finished"] * 4
    assert results.global_batch_size.tolist() == [8, 16, 8, 16]
    for row in results.itertuples():
        found, spec = status(row.folder), SearchFolder.find(row.folder).read_spec()
        assert (spec.num_nodes, len(found["trials"])) == (row.num_nodes, 1)
        assert list(found["data"].values()) == [row.dataset_size * 0.9, row.dataset_size * 0.1, 20]
        assert found["best"]["config"]["batch_size"] == row.global_batch_size
        assert found["best"]["test"]["accuracy"] == row.test_score
        assert row.rows_per_second * row.train_seconds == pytest.approx(2 * row.train_rows, 0.01)

    before = objects()
    shutil.rmtree("c")
    tuneyard_run(*arguments, env=env)
    assert objects() == before and tokenised() == []
    assert Path("results/plan/results.csv").read_text() == written


def test_an_interrupted_row_goes_on_even_after_a_new_row_that_fails(
    table, ray_cluster, tiny_model, monkeypatch, capsys
):
    file = table({"epochs": 3}, {})
    arguments = ["design", file, "--checkpoint_freq=1", "--mlflow=off"]
    record = Controller._record

    def interrupting(controller, line):
        record(controller, line)
        if getattr(line, "rows", None):
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Controller, "_record", interrupting)
        assert main(arguments) == 143
    assert "design plan.csv" in capsys.readouterr().err
    results = pd.read_csv("results/plan/results.csv")
    assert results.state.tolist() == ["interrupted", "pending"]
    (first,) = status(results.folder[0])["trials"][0]["history"]

    broken = shutil.copytree(tiny_model, Path("broken"))
    (broken / "model.safetensors").write_bytes(b"torn")
    table({"automodel_name": "broken"}, {"epochs": 3})
    assert main(arguments) == 1
    said = capsys.readouterr()
    assert "Row 1 failed" in said.err
    assert "Row 2 finished: val_" in said.out and "Next:" not in said.out
    results = pd.read_csv("results/plan/results.csv")
    assert results.state.tolist() == ["failed", "finished"]
    assert results.error.notna().tolist() == [True, False]
    state = SearchFolder.find(results.folder[1]).read_state()
    assert len(state.runs) == 2 and state.trials[0].epoch == 3
    assert state.trials[0].history[0] == first and state.trials[0].times[0] < state.runs[1].at
