"""Searches on a two-node cluster whose nodes cannot read the driver's files."""

import os
import shutil
import sys
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from support.gated import PLACED, gated_search
from support.running import ROOT, numbers, status, tuneyard_run

from tuneyard.cli.main import run
from tuneyard.core.s3 import place, upload_file

pytestmark = pytest.mark.slow


@pytest.fixture
def refusal(two_nodes):
    def refused(*arguments):
        address = ["--address", two_nodes.address]
        done = tuneyard_run(*arguments, *address, env=two_nodes.env, expect=2)
        assert "Traceback" not in done.stderr
        return " ".join(done.stderr.split())

    return refused


def test_trials_take_a_node_each_and_outlive_the_loss_of_one(two_nodes, unbroken, tmp_path):
    flags = ["--gpu", 2, "--address", two_nodes.address, "--output", "s"]
    with gated_search(tmp_path / "log", *flags, env=two_nodes.env) as search:
        search.wait_until(lambda: len(search.at_gate()) == 2)
        first = {seen["node"]: seen for seen in search.at_gate()}
        assert sorted(first) == ["head", "second"]
        for node, seen in first.items():
            assert sorted(seen["gpus"].split(",")) == ["0", "1"]
            ours, users = map(Path, seen["code"])
            assert "py_modules_files" in ours.parts and not ours.is_relative_to(ROOT)
            assert users.is_relative_to(two_nodes.folder / node)
        try:
            two_nodes.ask("kill", "second")
            search.wait_until(lambda: "has left" in search.said())
            search.finish()
        finally:
            two_nodes.ask("remove", "second")
            two_nodes.ask("add", "second", 2)

    assert numbers("s") == unbroken
    moved = first["second"]["trial"]
    nodes = [seen["node"] for seen in search.places() if seen["trial"] == moved]
    assert nodes == ["second"] * 5 + ["head"] * 5
    runs = Counter((seen["trial"], seen["epoch"]) for seen in search.places())
    assert [key for key, count in runs.items() if count > 1] == [(moved, 5)]
    assert not list(two_nodes.folder.glob("head/tuneyard-scratch-shipment-*"))


def test_autoscaling_cluster_is_waited_for_and_each_node_that_joins_gets_work(
    two_nodes, unbroken, tmp_path
):
    flags = ["--gpu", 3, "--address", two_nodes.address, "--output", "s"]
    two_nodes.ask("announce_autoscaler", True)
    added = []
    try:
        with gated_search(tmp_path / "log", *flags, env=two_nodes.env) as search:
            search.wait_until(lambda: "Waiting for the autoscaler" in search.said())
            assert "needs 1 CPU and 3 GPU" in search.said() and "and 2 GPU" in search.said()
            for name in ("third", "fourth"):
                two_nodes.ask("add", name, 3)
                added.append(name)
                search.wait_until(lambda: [seen["node"] for seen in search.at_gate()] == added)
            search.finish()
    finally:
        two_nodes.ask("announce_autoscaler", False)
        for name in added:
            two_nodes.ask("remove", name)
    assert numbers("s") == unbroken


def test_trial_that_no_node_fits_is_refused_with_both_numbers(refusal):
    said = refusal(PLACED, "--gpu", 3, "--output", "s")
    assert "asks for 3 per trial" in said and "has 2 GPUs" in said
    assert not Path("s").exists()


def test_output_that_the_nodes_do_not_share_is_refused(two_nodes, refusal):
    said = refusal(PLACED, "--output", two_nodes.private / "new" / "s")
    assert "does not see what this machine writes" in said and "s3://" in said
    assert not (two_nodes.private / "new").exists()


def test_gpus_that_the_framework_cannot_use_are_refused(refusal, shop_files):
    flags = ["--data", shop_files["data"], "--target", "rent", "--mlflow", "off", "--output", "s"]
    said = refusal("a", *flags, "--gpu", 1)
    assert "make install GPU=1" in said and "--gpu 0" in said
    assert not Path("s").exists()


def test_keras_search_runs_from_private_data_into_s3_and_announces_the_cpu(
    two_nodes, bucket, shop_files
):
    data = shutil.copy(shop_files["data"], two_nodes.private)
    upload_file(shop_files["test"], place(f"{bucket}/year=2024/rows.csv"))
    rows = f"{bucket}/year=2024/rows.csv"
    flags = ["--data", data, "--val", rows, "--test", rows, "--target", "rent", "--mlflow", "off"]
    flags += ["--layers", "[16]", "--lr", 0.01, "--batch_size", 32, "--optimizer", "adam"]
    flags += ["--stop", 12, "--address", two_nodes.address, "--output", f"{bucket}/s"]
    env = two_nodes.env | {"AWS_ENDPOINT_URL": os.environ["AWS_ENDPOINT_URL"]}
    said = tuneyard_run("a", *flags, env=env).stdout
    assert " ".join(said.split()).count("Trials run on the CPU") == 2  # Before, and after.
    tested = status(f"{bucket}/s")["best"]["test"]
    assert tested["r2"] > 0.7

    assert run(["predict", f"{bucket}/s", "--data", rows, "--output", f"{bucket}/out.csv.gz"]) == 0
    Path("out.csv.gz").write_bytes(place(f"{bucket}/out.csv.gz").read_bytes())
    frame = pd.read_csv("out.csv.gz")
    assert (frame["prediction"] - frame["rent"]).abs().mean() == pytest.approx(tested["mae"], 1e-4)


def test_ensemble_of_cpu_learners_is_chosen_from_checkpoints_on_s3(two_nodes, bucket, shop_files):
    data, test = (shutil.copy(shop_files[part], two_nodes.private) for part in ("data", "test"))
    flags = ["--data", data, "--test", test, "--target", "rent", "--mlflow", "off", "--cv", 2]
    flags += ["--family", "[lightgbm,forest,linear,kernel]", "--trials", 9, "--stop", 12, "--refit"]
    flags += ["--address", two_nodes.address, "--output", f"{bucket}/s"]
    env = two_nodes.env | {"AWS_ENDPOINT_URL": os.environ["AWS_ENDPOINT_URL"]}
    tuneyard_run("auto", *flags, env=env)
    assert run(["predict", f"{bucket}/s", "--data", test, "--output", "out.csv"]) == 0
    frame, tested = pd.read_csv("out.csv"), status(f"{bucket}/s")["ensemble"]["test"]
    assert (frame["prediction"] - frame["rent"]).abs().mean() == pytest.approx(tested["mae"], 1e-4)

    place(f"{bucket}/s/checkpoints").remove()
    export = ["export", f"{bucket}/s", "--trial", 3, "--output", f"{bucket}/three"]
    assert "it reached the same score" in tuneyard_run(*export, env=env).stdout
    assert not place(f"{bucket}/three/.unfinished").exists()
    assert run(["predict", f"{bucket}/three", "--data", test, "--output", "three.csv"]) == 0


def test_script_travels_to_the_nodes_gets_its_gpus_and_logs_to_s3(two_nodes, bucket, capsys):
    (home := two_nodes.private / "mine").mkdir()
    (home / "sibling.py").write_text("import os; GPUS = os.environ['CUDA_VISIBLE_DEVICES']")
    (home / "train.py").write_text(
        "import os, sys, sibling; open(sys.argv[2] + '/model', 'w').write(sys.argv[1])\n"
        "open(sys.argv[3] + '/plot', 'w').write(sys.argv[1])\n"
        "print('on', sibling.GPUS, 'in', os.getcwd()); print(f'loss={sys.argv[1]}')"
    )
    flags = ["--x", "[2,1]", "--metric", "loss", "--gpu", 2, "--mlflow", "off"]
    flags += ["--address", two_nodes.address, "--output", f"{bucket}/s"]
    env = two_nodes.env | {"AWS_ENDPOINT_URL": os.environ["AWS_ENDPOINT_URL"]}
    command = f"{Path(sys.executable).resolve()} train.py {{x}} {{checkpoint}} {{trial_dir}}"
    tuneyard_run("script", command, *flags, env=env, cwd=home)
    assert place(f"{bucket}/s/best/model").read_bytes() == b"1"
    assert place(f"{bucket}/s/trials/trial_0/plot").read_bytes() == b"2"
    assert run(["logs", f"{bucket}/s", "--trial", "0"]) == 0
    _, gpus, _, folder, _ = capsys.readouterr().out.split()
    assert sorted(gpus.split(",")) == ["0", "1"] and "shipment" in folder
