"""A SageMaker on loopback. Unlike moto's, it can stop a job, and can really run a job's hosts.

S3 and IAM are moto's. Use it with `from support.sagemaker import sagemaker`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from support.cluster import SUPPORT
from support.forks import fork_variables
from support.nodes import kill_families
from support.running import ROOT
from tuneyard.core.s3 import download, place

HOSTS = ("127.0.0.1", "localhost")
_PACKAGES = ("tuneyard", "data", "models", "search_spaces", "trainables")


class Container:
    """One host, started as SageMaker would start it. It cannot read the checkout's Tuneyard."""

    def __init__(self, request, name, hosts):
        # Ray's sockets go here, and their paths must be short.
        self.root = Path(tempfile.mkdtemp(prefix="ml"))
        for folder in ("input/config", "output", "model", "home", "tmp"):
            (self.root / folder).mkdir(parents=True)
        resources = {"current_host": name, "hosts": hosts, "network_interface_name": "lo"}
        (self.root / "input/config/resourceconfig.json").write_text(json.dumps(resources))
        for channel in request["InputDataConfig"]:
            source = place(channel["DataSource"]["S3DataSource"]["S3Uri"])
            download(source, self.root / "input/data" / channel["ChannelName"])
        python, script = request["AlgorithmSpecification"]["ContainerEntrypoint"]
        assert python == "python3"
        env = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
        env |= fork_variables()
        env |= request["Environment"] | {
            "PATH": os.environ["PATH"],
            "HOME": str(self.root / "home"),
            "TMPDIR": str(self.root / "tmp"),
            # The libraries are there already, as in an image of one's own.
            "PIP_NO_INDEX": "1",
            "PIP_NO_DEPS": "1",
            "PYTHONPATH": str(shutil.copytree(SUPPORT / "node_site", self.root / "site")),
            "HIDDEN_FROM_NODES": os.pathsep.join(str(ROOT / name) for name in _PACKAGES),
            "TEST_NODE": name,
        }
        program = [sys.executable, script.replace("/opt/ml", str(self.root))]
        with (self.root / "log").open("w") as log:
            self.process = subprocess.Popen(program, env=env, cwd=self.root, stdout=log, stderr=log)

    def said(self):
        return (self.root / "log").read_text()

    def failure(self):
        file = self.root / "output/failure"
        return file.read_text() if file.exists() else None

    def leftovers(self):
        """Its processes, wherever in the process tree they have ended up."""
        own = str(self.root / "tmp")
        processes = psutil.process_iter(["environ"])
        return [one for one in processes if (one.info["environ"] or {}).get("TMPDIR") == own]

    def remove(self):
        kill_families(self.leftovers())
        self.process.wait()
        shutil.rmtree(self.root, ignore_errors=True)


class Job:
    def __init__(self, request, region, description):
        self.request, self.region, self.description = request, region, description
        self.containers, self.past = [], []

    def start(self):
        """Again, it is what follows a spot interruption: new machines, with empty disks."""
        hosts = HOSTS[: self.request["ResourceConfig"]["InstanceCount"]]
        self.past += self.containers
        self.containers = [Container(self.request, name, hosts) for name in hosts]
        self.description = None

    def interrupt(self):
        self.description = {"TrainingJobStatus": "InProgress", "SecondaryStatus": "Interrupted"}
        for container in self.containers:
            container.process.terminate()
        return [container.process.wait(120) for container in self.containers]

    def end(self, state, **more):
        self.description = {"TrainingJobStatus": state, "SecondaryStatus": state, **more}

    def describe(self):
        if self.description:
            return self.description
        codes = [container.process.poll() for container in self.containers]
        if any(codes):
            reasons = [one.failure() for one in self.containers if one.failure()]
            self.end("Failed", FailureReason="".join(reasons[:1]))
        elif None not in codes:
            self.end("Completed")
        return self.description or {
            "TrainingJobStatus": "InProgress",
            "SecondaryStatus": "Training",
        }


class SageMaker:
    def __init__(self, role, bucket):
        self.role, self.bucket = role, bucket
        self.runs = False
        """Whether a job starts when it is created. Otherwise the test starts or ends it."""
        self.on_create = lambda job: None
        self.refusal = None
        """The code and message with which to refuse new jobs."""
        self.jobs = []

    @property
    def requests(self):
        return [job.request for job in self.jobs]

    def answer(self, operation, request, region):
        """As on AWS, a job is known only in its own region."""
        name, there = request["TrainingJobName"], [job for job in self.jobs if job.region == region]
        job = next((job for job in there if job.request["TrainingJobName"] == name), None)
        if operation == "CreateTrainingJob":
            if job or self.refusal:
                return _refused(*self.refusal or ("ResourceInUse", "Names must be unique"))
            starting = {"TrainingJobStatus": "InProgress", "SecondaryStatus": "Starting"}
            job = Job(request, region, starting)
            if self.runs:
                job.start()
            self.on_create(job)
            self.jobs.append(job)
            return 200, {"TrainingJobArn": f"arn:aws:sagemaker:::training-job/{name}"}
        if job is None:
            return _refused("ValidationException", "Requested resource not found.")
        if operation == "StopTrainingJob":
            job.interrupt()
            job.end("Stopped")
            return 200, {}
        return 200, job.describe()


def _refused(code, message):
    return 400, {"__type": code, "message": message}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        operation = self.headers["X-Amz-Target"].partition(".")[2]
        region = self.headers["Authorization"].split("/")[2]
        code, answer = self.server.service.answer(operation, request, region)
        body = json.dumps(answer).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def make_role(service="sagemaker.amazonaws.com"):
    """Its ARN."""
    import boto3

    statement = {"Effect": "Allow", "Principal": {"Service": service}, "Action": "sts:AssumeRole"}
    return boto3.client("iam", region_name="us-east-1").create_role(
        RoleName=f"Trainer-{uuid.uuid4().hex[:8]}",
        Path="/service-role/",
        AssumeRolePolicyDocument=json.dumps({"Version": "2012-10-17", "Statement": [statement]}),
    )["Role"]["Arn"]


@pytest.fixture
def sagemaker(bucket, monkeypatch):
    """`.role` and `.bucket` are names. This process and its children are set up to reach it."""
    if os.environ.get("TUNEYARD_TEST_S3"):
        pytest.skip("The roles need moto's server.")
    monkeypatch.setattr("tuneyard.launch.sagemaker.jobs.PAUSE", 0.2)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.service = SageMaker(make_role().rpartition("/")[2], bucket.removeprefix("s3://"))
        monkeypatch.setenv("AWS_ENDPOINT_URL_SAGEMAKER", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.service
        finally:
            server.shutdown()
            for job in server.service.jobs:
                for container in job.past + job.containers:
                    container.remove()
