"""Following, stopping and resuming. These jobs have no hosts: the tests end them."""

import json
import os
import shutil
import signal

import pytest
from support.running import WALK, assert_mirrored, status

import tuneyard
from tuneyard.errors import SearchFailed
from tuneyard.launch.sagemaker import following
from tuneyard.launch.sagemaker.flags import SageMakerFlags
from tuneyard.launch.sagemaker.launcher import run_job
from tuneyard.s3 import local_copy, place
from tuneyard.store.folder import SearchFolder


@pytest.fixture
def output(bucket):
    return f"{bucket}/runs/one"


def between_polls(monkeypatch, action):
    """Does something in place of the follower's pause."""
    monkeypatch.setattr(following, "time", type("Clock", (), {"sleep": lambda seconds: action()}))


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def test_ctrl_c_leaves_the_job_to_be_followed_stopped_and_resumed(
    sagemaker, launch, output, monkeypatch
):
    between_polls(monkeypatch, ctrl_c)
    flags = {"output": output, "job_name": "mine", "spot": True}
    said = launch(WALK, **flags, expect=130)
    assert "goes on, and is billed" in said and f"sagemaker stop {output}" in said
    assert "already holds a search" in launch(WALK, **flags, expect=2)
    assert "Following the job mine" in launch("follow", output, expect=130)
    assert "has a job already" in launch("--resume", output, expect=130)
    (job,) = sagemaker.jobs
    assert job.describe()["TrainingJobStatus"] == "InProgress"

    launch("stop", output, expect=0)
    assert job.describe()["TrainingJobStatus"] == "Stopped"
    assert "nothing to stop" in launch("stop", output, expect=0)
    assert "was stopped" in launch("follow", output, expect=1)

    launch("--resume", output, instance_type="ml.g5.xlarge", trials=12, expect=130)
    first, second = sagemaker.requests
    assert second["TrainingJobName"].startswith("mine-2")
    assert second["RoleArn"] == first["RoleArn"] and second["EnableManagedSpotTraining"]
    assert second["ResourceConfig"]["InstanceType"] == "ml.g5.xlarge"
    assert SearchFolder.find(output).read_spec().trials == 12


def test_job_that_aws_refuses_can_be_tried_again(sagemaker, launch, output):
    sagemaker.refusal = ("ResourceLimitExceeded", "The limit for ml.g4dn.xlarge is 0 Instances")
    said = launch(WALK, output=output, expect=1)
    assert "0 Instances" in said and f"sagemaker --resume {output}" in said
    assert "has no job" in launch("follow", output, expect=1)
    sagemaker.refusal = ("InvalidSignatureException", "It should read x-amz-security-token:SECRET")
    assert "SECRET" not in launch("--resume", output, expect=1)

    sagemaker.refusal = None
    sagemaker.on_create = lambda job: job.end("Stopped", SecondaryStatus="MaxRuntimeExceeded")
    assert "reached --max_hours" in launch("--resume", output, expect=1)


@pytest.mark.slow
def test_run_job_takes_up_what_it_began_and_mirrors_it(
    sagemaker, output, ray_cluster, monkeypatch, tmp_path
):
    uri, job = f"sqlite:///{tmp_path}/mlflow.db", SageMakerFlags(role=sagemaker.role)
    flags = {"output": output, "trials": 2, "stop": 2}
    between_polls(monkeypatch, lambda: sagemaker.jobs[-1].end("Failed", FailureReason="no room"))
    with pytest.raises(SearchFailed, match="no room"):
        run_job(WALK, flags, job)

    def work():
        tuneyard.search(resume=output)
        sagemaker.jobs[-1].end("Completed")

    between_polls(monkeypatch, work)
    for _ in range(2):
        assert str(run_job(WALK, flags | {"mlflow": uri}, job)) == output
    assert len(sagemaker.jobs) == 2 and status(output)["state"] == "finished"
    assert_mirrored(uri, output)


@pytest.mark.slow
def test_local_data_and_model_reach_the_job_and_the_hub_token_does_not(
    sagemaker, launch, output, ray_cluster, tiny_model, reviews_csv, monkeypatch, tmp_path
):
    home = tmp_path / "home"
    model = shutil.copytree(tiny_model, home / "My_model.v2")
    (model / "model.onnx").write_bytes(b"not needed")
    for name in ("train 1.csv", "a/val.csv", "b/val.csv"):
        (home / name).parent.mkdir(exist_ok=True)
        shutil.copy(reviews_csv, home / name)
    flags = {"data": home / "train 1.csv", "val": f"a={home}/a/val.csv,b={home}/b/val.csv"}
    flags |= {"model_name_or_path": model, "first_sequence": "text", "label": "label"}
    flags |= {"trials": 1, "stop": 1, "mlflow": "off", "output": output, "push": "me/reviews"}
    monkeypatch.setenv("HF_TOKEN", "hf_stays_here")
    pushed = []
    monkeypatch.setattr(
        "tuneyard.models.transformer.hub.push",
        lambda best, repo: pushed.append((repo, json.loads((best / "tuneyard.json").read_text()))),
    )

    between_polls(monkeypatch, lambda: sagemaker.jobs[-1].end("Stopped"))
    launch("text", **flags, expect=1)
    assert sagemaker.requests[0]["TrainingJobName"].startswith("My-model-v2-") and not pushed

    def work():
        shutil.rmtree(home)
        tuneyard.search(resume=output)
        sagemaker.jobs[-1].end("Completed")

    between_polls(monkeypatch, work)
    launch("text", "--resume", **flags, expect=0)
    ((repo, winner),) = pushed
    assert repo == "me/reviews" and {"val_accuracy/a", "val_accuracy/b"} <= set(winner["metrics"])
    files = [path for path in local_copy(place(output)).rglob("*") if path.is_file()]
    assert "model.onnx" not in {path.name for path in files}
    sent = b"".join([json.dumps(sagemaker.requests).encode(), *(f.read_bytes() for f in files)])
    assert b"hf_stays_here" not in sent

    assert "Winner" in launch("--resume", output, expect=0) and len(sagemaker.jobs) == 2
