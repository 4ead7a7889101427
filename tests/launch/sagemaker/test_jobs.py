"""Jobs that really run, from the files that the launcher uploaded."""

import json
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter

import pytest
from ray._private.utils import get_num_cpus
from support.cluster import KEYS
from support.gated import PLACED, GatedSearch
from support.running import SPACES, WALK, numbers, program, status

import tuneyard
from tuneyard.core.s3 import local_copy, place
from tuneyard.engine.resources import Node
from tuneyard.launch.sagemaker import host
from tuneyard.spec.search_spec import SearchSpec
from tuneyard.spec.space import find_space

pytestmark = pytest.mark.slow


def test_two_hosts_are_interrupted_and_go_on_with_no_committed_epoch_lost(
    sagemaker, ray_cluster, tmp_path
):
    home, log = shutil.copytree(SPACES, tmp_path / "home"), tmp_path / "job.log"
    output = f"s3://{sagemaker.bucket}/walk"
    flags = ["--role", sagemaker.role, "--instance_type", "ml.m7i.48xlarge", "--instance_count", 2]
    # Each trial takes a whole host, so both hosts must work.
    flags += ["--spot", "--cpu", get_num_cpus(), "--log", log, "--output", output]
    log.with_suffix(".gate").touch()
    with (
        log.with_suffix(".output").open("w") as said,
        subprocess.Popen(
            program("sagemaker", home / "placed.py", *flags), stdout=said, stderr=said
        ) as process,
    ):
        try:
            launcher = GatedSearch(process, log)
            launcher.wait_until(lambda: "Starting" in launcher.said())
            (job,) = sagemaker.jobs
            shutil.rmtree(home)
            with pytest.MonkeyPatch.context() as patch:
                # The sockets of a forked process would not be found among its container's.
                patch.delenv("TEST_FORK_SERVER", raising=False)
                job.start()
            meeting = place(output) / "sagemaker" / job.request["TrainingJobName"] / "head.json"

            def epochs():
                return [len(trial["history"]) for trial in status(output)["trials"]]

            launcher.wait_until(lambda: len(launcher.at_gate()) == 2 and epochs() == [4, 4])
            tokens = {
                one.info["environ"].get("RAY_AUTH_TOKEN")
                for container in job.containers
                for one in container.leftovers()
                if one.name() == "raylet" and one.info["environ"]["RAY_AUTH_MODE"] == "token"
            }
            listening = {
                end.laddr.ip
                for container in job.containers
                for one in container.leftovers()
                for end in one.net_connections("tcp")
            }
            committed = status(output)["trials"]
            assert job.interrupt() == [143, 143]
            assert status(output)["state"] == "interrupted"
            assert not any(container.failure() for container in job.containers)
            launcher.wait_until(lambda: not any(one.leftovers() for one in job.containers))

            # What a head leaves behind when it loses power and gets no SIGTERM.
            dead_claim = place(output) / ".tuneyard.lease" / "dead"
            dead_claim.write_bytes(b"held\n")
            meeting.write_bytes(b'{"host": "127.0.0.1", "port": 9, "token": "old"}')
            job.start()
            # The unbroken search runs while the new head waits for the dead one's lease.
            tuneyard.search(PLACED, log=str(tmp_path / "whole.log"), output="w")
            launcher.finish()
        finally:
            process.kill()

    assert numbers(output) == numbers("w")
    for before, after in zip(committed, status(output)["trials"], strict=False):
        assert after["history"][:4] == before["history"]
    assert set(Counter(log.read_text().splitlines()).values()) == {1}, "an epoch ran twice"
    assert {one["node"] for one in launcher.at_gate()[:2]} == {"127.0.0.1", "localhost"}
    for one in launcher.places():
        assert "/tuneyard-job-" in one["code"][0]
    assert "Winner: trial" in launcher.said()
    assert not dead_claim.exists() and not meeting.exists()
    winner = (place(output) / "best" / "position").read_bytes()
    assert (job.containers[0].root / "model" / "position").read_bytes() == winner

    assert listening and all(ip.endswith("127.0.0.1") for ip in listening)
    (token,) = tokens
    roots = [local_copy(place(output)), *(one.root for one in job.past + job.containers)]
    files = [path for root in roots for path in root.rglob("*") if path.is_file()]
    assert any(path.name == "raylet.out" for path in files)
    everything = b"".join(path.read_bytes() for path in files).decode(errors="replace")
    everything += launcher.said() + json.dumps(job.request)
    assert not any(secret in everything for secret in [token, *KEYS.values()])


def test_a_function_under_pbt_gives_in_a_job_what_it_gives_here(sagemaker, launch):
    sagemaker.runs, output = True, f"s3://{sagemaker.bucket}/evolved"
    space, flags = SPACES / "walk_function.py", {"schedule": "pbt", "trials": 2, "stop": 6}
    said = launch(space, **flags, instance_type="ml.m5.large", output=output, expect=0)
    assert "2 finished, 1 replaced" in said and "confirm" not in said
    tuneyard.search(space, **flags, output="here", debug=True)
    assert numbers(output) == numbers("here")


def test_failure_reason_reaches_sagemaker_and_the_user(sagemaker, launch):
    sagemaker.runs = True
    said = launch(WALK, fault="raise", trials=1, instance_type="ml.m5.large", expect=1)
    (container,) = sagemaker.jobs[0].containers
    assert "the walk fell over" in container.failure() and len(container.failure()) <= 1024
    assert "the walk fell over" in said and "sagemaker --resume s3://" in said


def test_job_that_cannot_see_its_rented_gpus_fails_before_any_trial(sagemaker, launch):
    sagemaker.runs, output = True, f"s3://{sagemaker.bucket}/walk"
    said = launch(WALK, instance_type="ml.g5.48xlarge", gpu=8, output=output, expect=1)
    assert "cannot be used, so the job ends" in said and "a trial needs 8" in said
    assert status(output)["trials"] == []


def test_job_is_told_to_check_its_gpus_by_default_but_not_with_gpu_0(sagemaker, launch):
    sagemaker.on_create = lambda job: job.end("Stopped")
    needed = []
    for gpu in (None, 0.5, 0):
        launch(WALK, gpu=gpu, expect=1)
        channel = sagemaker.requests[-1]["InputDataConfig"][0]["DataSource"]["S3DataSource"]
        needed.append(json.loads((place(channel["S3Uri"]) / "job.json").read_bytes())["gpus"])
    assert needed == [1, 0.5, 0]


def test_gpus_that_the_driver_shows_are_tried_by_the_searchs_own_framework(monkeypatch):
    monkeypatch.setattr("tuneyard.engine.cluster.this_machine", lambda: Node(4, 64))
    spec = SearchSpec(id="s", space="text", code=find_space("text").code, params={})
    assert "of the 64 GPUs" in host.gpu_problem(spec, 64)
    assert host.gpu_problem(spec.model_copy(update={"code": find_space(WALK).code}), 64) is None


def test_failed_install_leaves_a_reason(sagemaker, launch):
    def spoil_and_start(job):
        channel = job.request["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"]
        (place(channel) / "requirements.txt").write_bytes(b"ray==0.0.0.1\n")
        job.start()

    sagemaker.on_create = spoil_and_start
    said = launch(WALK, expect=1)
    assert "pip could not install" in said and "ray==0.0.0.1" in said


@pytest.mark.parametrize("module", ["sagemaker.host", "sagemaker.settings", "design.options"])
def test_what_the_host_and_the_command_line_import_leaves_ray_and_pandas_unloaded(module):
    code = f"import sys, tuneyard.launch.{module}; print(*{{'ray', 'pandas'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_host_waits_for_its_name_to_resolve(monkeypatch):
    answers = iter([OSError(), OSError(), "10.0.0.7"])

    def resolve(name):
        if isinstance(answer := next(answers), OSError):
            raise answer
        return answer

    monkeypatch.setattr(host.socket, "gethostbyname", resolve)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    assert host.address_of("algo-1") == "10.0.0.7"


def test_host_accepts_only_an_invitation_from_a_live_head(tmp_path):
    meeting = tmp_path / "head.json"
    assert host.read_invitation(meeting) is None
    with socket.create_server(("127.0.0.1", 0)) as head:
        whole = {"host": "127.0.0.1", "port": head.getsockname()[1], "token": "new"}
        meeting.write_text(json.dumps(whole))
        assert host.read_invitation(meeting) == whole
    assert host.read_invitation(meeting) is None
