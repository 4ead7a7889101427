"""Following, stopping and resuming. These jobs have no hosts: the tests end them."""

import json
import os
import re
import shlex
import shutil
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import boto3
import pytest
from support.running import WALK, assert_mirrored, status
from support.simulation import make_folder, simulate

import tuneyard
from tuneyard.cli.main import run
from tuneyard.core.s3 import local_copy, place
from tuneyard.decisions.records import Ended, Started
from tuneyard.errors import SearchFailed
from tuneyard.launch.sagemaker import host, jobs
from tuneyard.spec.search_spec import Code
from tuneyard.store.folder import SearchFolder

pytestmark = pytest.mark.slow


@pytest.fixture
def output(bucket):
    return f"{bucket}/runs/one"


def between_polls(monkeypatch, action):
    """Does something in place of the follower's pause."""
    monkeypatch.setattr(jobs, "time", type("Clock", (), {"sleep": lambda seconds: action()}))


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


@pytest.mark.parametrize("later_region", [None, "ap-south-1"])
def test_printed_commands_work_in_a_shell_with_no_region_or_another(
    later_region, sagemaker, launch, monkeypatch, capsys, tmp_path
):
    def printed(said, start):
        return shlex.split(re.search(rf" ({start} s3://.*)", said)[1])

    def run_printed(said, start, expect):
        assert run(printed(said, start)) == expect
        return "".join(capsys.readouterr())

    name, where = f"{sagemaker.bucket}-eu", {"LocationConstraint": "eu-west-1"}
    boto3.client("s3", "eu-west-1").create_bucket(Bucket=name, CreateBucketConfiguration=where)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    between_polls(monkeypatch, ctrl_c)
    said = launch(WALK, bucket=name, trials=1, stop=1, expect=130)
    assert "--region eu-west-1 --follow" in said

    monkeypatch.delenv("AWS_REGION")
    for variable in ("AWS_REGION", "AWS_DEFAULT_REGION") if later_region else ():
        monkeypatch.setenv(variable, later_region)
    assert "goes on, and is billed" in run_printed(said, "sagemaker follow", 130)
    said = run_printed(said, "sagemaker stop", 0)
    assert sagemaker.jobs[0].describe()["TrainingJobStatus"] == "Stopped"

    def work():
        simulate(SearchFolder.find(printed(said, "--resume")[1]), score=lambda task, epoch: 1.0)
        sagemaker.jobs[-1].end("Completed")

    between_polls(monkeypatch, work)
    said = run_printed(said, "sagemaker --resume", 0)
    said = run_printed(said, "sagemaker --resume", 0)  # With more trials.
    assert len(json.loads(run_printed(said, "status", 0))["trials"]) == 2
    # An interrupted design prints the command that began it, which may name no region either.
    between_polls(monkeypatch, ctrl_c)
    launch(WALK, bucket=name, expect=130)
    assert [job.region for job in sagemaker.jobs] == ["eu-west-1"] * 4


def test_printed_sync_names_the_store_that_was_mirrored_to(
    sagemaker, launch, output, monkeypatch, tmp_path
):
    down = SimpleNamespace(grace=0, finish=lambda wait, leave_running: "MLflow is down.")
    monkeypatch.setattr(jobs, "MirrorProcess", lambda folder, uri: down)
    between_polls(monkeypatch, ctrl_c)
    said = launch(WALK, output=output, mlflow=(uri := f"sqlite:///{tmp_path}/own.db"), expect=130)
    assert f"sync {output} --mlflow {uri}" in said


def test_resume_heeds_flags_with_the_prefix(sagemaker, launch, output, tmp_path):
    sagemaker.on_create = lambda job: job.end("Stopped")
    launch(WALK, output=output, mlflow="off", expect=1)
    refusals = {
        "--tuneyard_debug=true": "Leave out --debug",
        "--tuneyard_address=auto": "Leave out --address",
        "--tuneyard_push=me/model": "Only text models",
        "--dry_run=true": "cannot go with --resume",
    }
    for flag, complaint in refusals.items():
        assert complaint in launch("--resume", output, flag, expect=2), flag
    assert len(sagemaker.jobs) == 1

    sagemaker.refusal = ("ResourceLimitExceeded", "So that no mirror is started.")
    launch("--resume", output, tuneyard_mlflow=(uri := f"sqlite:///{tmp_path}/own.db"), expect=1)
    assert jobs.latest_job(SearchFolder.find(output)).mlflow == uri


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


def test_extension_is_not_finished_until_a_job_has_run_it(sagemaker, launch, output, monkeypatch):
    def work():
        simulate(SearchFolder.find(output), score=lambda task, epoch: 1.0)
        (place(output) / "report.html").write_bytes(b"<html>")
        sagemaker.jobs[-1].end("Completed")

    between_polls(monkeypatch, work)
    said = launch(WALK, output=output, trials=2, stop=1, expect=0)
    assert f"sagemaker --resume {output} --trials 4" in said
    assert "fresh seeds (on this machine" in said and f"aws s3 cp {output}/report.html ." in said

    between_polls(monkeypatch, lambda: sagemaker.jobs[-1].end("Failed", FailureReason="no room"))
    assert "no room" in launch("--resume", output, trials=3, expect=1)
    between_polls(monkeypatch, work)
    for _ in range(2):
        launch("--resume", output, expect=0)
        assert len(sagemaker.jobs) == 3 and len(status(output)["trials"]) == 3


def test_notices_are_told_once_while_the_job_runs(sagemaker, launch, output, monkeypatch):
    folder, job_holds = SearchFolder(place(output)), ExitStack()

    def begin():
        job_holds.enter_context(folder.lock())
        folder.journal_writer().append(Started(notices=["Trials run on the CPU."]))
        sagemaker.jobs[0].description["SecondaryStatus"] = "Training"

    steps = iter([begin, lambda: None, ctrl_c])
    between_polls(monkeypatch, lambda: next(steps)())
    with job_holds:
        said = launch(WALK, output=output, expect=130)
    assert said.count("Trials run on the CPU.") == 1


def test_host_does_not_give_an_earlier_jobs_reason(tmp_path, monkeypatch):
    def fail(**flags):
        raise SearchFailed("the new cause")

    folder = make_folder(tmp_path / "s")
    folder.journal_writer().append(Ended(error="the old cause"))
    monkeypatch.setattr("tuneyard.api.search", fail)
    with pytest.raises(SearchFailed, match="the new cause"):
        host._search(folder)


def test_same_command_with_resume_takes_up_what_it_began_and_mirrors_it(
    sagemaker, launch, output, monkeypatch, tmp_path
):
    uri, flags = f"sqlite:///{tmp_path}/mlflow.db", {"output": output, "trials": 2, "stop": 2}
    between_polls(monkeypatch, lambda: sagemaker.jobs[-1].end("Failed", FailureReason="no room"))
    assert "no room" in launch(WALK, **flags, expect=1)

    def work():
        tuneyard.search(resume=output, debug=True)
        sagemaker.jobs[-1].end("Completed")

    between_polls(monkeypatch, work)
    for _ in range(2):
        assert f"{output}: finished" in launch(WALK, "--resume", **flags, mlflow=uri, expect=0)
    assert len(sagemaker.jobs) == 2 and status(output)["state"] == "finished"
    assert_mirrored(uri, output)


def test_local_data_and_model_reach_the_job_and_the_hub_token_does_not(
    sagemaker, launch, output, tiny_model, reviews_csv, monkeypatch, tmp_path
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
        lambda best, repo, private: pushed.append(
            (repo, json.loads((best / "tuneyard.json").read_text()))
        ),
    )

    between_polls(monkeypatch, lambda: sagemaker.jobs[-1].end("Stopped"))
    launch("text", **flags, expect=1)
    assert sagemaker.requests[0]["TrainingJobName"].startswith("My-model-v2-") and not pushed

    def work():
        shutil.rmtree(home)
        tuneyard.search(resume=output, debug=True)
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


def test_a_script_or_a_tuners_search_is_refused_with_the_reason(sagemaker, launch, bucket):
    assert "files and libraries are not sent" in launch("script", expect=2)
    script = Code(trainable="", kind="script", command=["train"], folder="/")
    make_folder(place(f"{bucket}/script"), code=script)
    assert "files and libraries are not sent" in launch("--resume", f"{bucket}/script", expect=2)
    make_folder(place(f"{bucket}/tuner"), code=Code(trainable="<notebook>", folder="/"))
    assert "pickled for this Python" in launch("--resume", f"{bucket}/tuner", expect=2)
    assert not sagemaker.jobs
