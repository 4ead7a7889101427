"""Real searches whose folder is on S3."""

import json
import os
import shutil
import subprocess
import time
from collections import Counter

import pandas as pd
import psutil
import pytest
from support.cluster import KEYS
from support.nodes import kill_families
from support.running import (
    SPACES,
    WALK,
    as_flags,
    assert_mirrored,
    numbers,
    program,
    status,
    trial_files,
    tuneyard_run,
)

import tuneyard
from tuneyard.cli.main import run
from tuneyard.core.s3 import local_copy, place, upload

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]


def test_killed_search_resumes_from_an_empty_folder_to_the_unbroken_result(bucket, tmp_path):
    flags = {"sampler": "tpe", "trials": 14, "concurrency": 1, "checkpoint_freq": 2}
    tuneyard.search(WALK, **flags, log=str(tmp_path / "whole.log"), output="whole")

    output, log = f"{bucket}/runs/s", tmp_path / "s.log"
    first = shutil.copytree(SPACES, tmp_path / "first")
    command = program("walk.py", *as_flags(flags), "--log", log, "--output", output)
    with subprocess.Popen(command, cwd=first, stdout=subprocess.DEVNULL) as search:
        try:
            while not (log.exists() and "trial_4 1" in log.read_text()):
                assert search.poll() is None
                time.sleep(0.01)
        finally:
            kill_families([psutil.Process(search.pid)])
    shutil.rmtree(first)
    assert status(output)["state"] == "interrupted"

    (empty := tmp_path / "empty").mkdir()
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    said = tuneyard_run("--resume", output, "--mlflow", uri, cwd=empty).stdout
    assert numbers(output) == numbers("whole")
    assert trial_files(output) == trial_files("whole") != {}
    assert not list(empty.iterdir())
    whole, broken = (
        Counter((tmp_path / f"{n}.log").read_text().split("\n")) for n in ("whole", "s")
    )
    assert set(broken) == set(whole) and (broken - whole).total() <= flags["checkpoint_freq"]
    assert "tuneyard.winner" in assert_mirrored(uri, output).data.tags
    assert json.loads(tuneyard_run("status", output, "--json").stdout) == status(output)

    copy = local_copy(place(output))
    assert sorted(os.listdir(copy / "checkpoints")) == sorted(os.listdir("whole/checkpoints"))  # noqa: PTH208
    files = [path for path in [*copy.rglob("*"), tmp_path / "mlflow.db"] if path.is_file()]
    everything = b"".join([said.encode(), *(path.read_bytes() for path in files)])
    assert not any(key.encode() in everything for key in KEYS.values())


def test_search_is_restored_from_s3_into_s3_and_synced(two_nodes, bucket, tmp_path):
    on_cluster = ["--address", two_nodes.address, "--schedule", "random", "--trials", 1]
    env = two_nodes.env | {"AWS_ENDPOINT_URL": os.environ["AWS_ENDPOINT_URL"]}
    tuneyard.search(WALK, lr=0.2, output="a")
    upload(tmp_path / "a", place(f"{bucket}/a"), seal="spec.json")
    flags = ["--restore", f"{bucket}/a", "--stop", 1, "--output", f"{bucket}/b"]
    tuneyard_run(WALK, *on_cluster, *flags, env=env)
    # From scratch, the first epoch ends near 1.
    assert status(f"{bucket}/b")["best"]["metrics"]["val_loss"] < 0.1
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    assert run(["sync", f"{bucket}/b", "--mlflow", uri]) == 0
    assert_mirrored(uri, f"{bucket}/b")


def test_a_model_that_writes_is_searched_on_s3_and_predicts_from_it(
    bucket, tiny_writers, chats_jsonl
):
    flags = {"data": chats_jsonl, "model_name_or_path": tiny_writers["chat"], "mlflow": "off"}
    flags |= {"trials": 2, "stop": 1, "concurrency": 1}
    tuneyard.search("generate", **flags, output=f"{bucket}/writer")
    tuneyard.search("generate", **flags, output="local", debug=True)
    there, here = (status(folder)["trials"] for folder in (f"{bucket}/writer", "local"))
    assert [trial["history"] for trial in there] == [trial["history"] for trial in here]
    rows = pd.DataFrame({"messages": ["so anna"]})
    assert (
        tuneyard.load(f"{bucket}/writer").predict(rows).equals(tuneyard.load("local").predict(rows))
    )
