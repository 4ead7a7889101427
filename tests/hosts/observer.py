"""Runs on the service host, and answers `Team.ask`: pytest itself has no route to the hosts.

It stays up, so that polling costs no imports.
"""

import json
import os
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path

import boto3
import requests
from hosts.team import BUCKET, DASHBOARD, MLFLOW, S3
from pyarrow.fs import copy_files
from support import running

BUCKET_NAME = BUCKET.removeprefix("s3://")
status = running.status


def _dashboard(path, method="GET"):
    token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    response = requests.request(method, DASHBOARD + path, headers=token, timeout=120)
    response.raise_for_status()
    return response.json()


def answers(url):
    try:
        return requests.get(url, timeout=60).ok
    except requests.ConnectionError:
        return False


def make_bucket():
    boto3.client("s3").create_bucket(Bucket=BUCKET_NAME)


def objects(folder):
    prefix = folder.removeprefix(f"{BUCKET}/")
    found = boto3.client("s3").list_objects_v2(Bucket=BUCKET_NAME, Prefix=prefix)
    return [one["Key"] for one in found.get("Contents", [])]


def save_bucket():
    """Moto keeps the searches, and so their logs, only in memory."""
    Path("/tmp/bucket").mkdir()
    copy_files(f"{BUCKET}?endpoint_override={S3}&region=us-east-1", "/tmp/bucket")


def live_nodes():
    nodes = _dashboard("/api/v0/nodes")["data"]["result"]["result"]
    return [node["node_ip"] for node in nodes if node["state"] == "ALIVE"]


def _submitted():
    return [job for job in _dashboard("/api/jobs/") if job["submission_id"]]


def _unfinished():
    return [job for job in _submitted() if job["status"] in ("PENDING", "RUNNING")]


def job_states(folder):
    """The states of a search's Ray jobs, oldest first."""
    jobs = sorted(_submitted(), key=lambda job: job["start_time"])
    return [j["status"] for j in jobs if (j["metadata"] or {}).get("tuneyard.folder") == folder]


def stop_jobs():
    for job in _unfinished():
        _dashboard(f"/api/jobs/{job['submission_id']}/stop", "POST")


def is_idle():
    return not _unfinished()


def assert_mirrored(folder):
    running.assert_mirrored(MLFLOW, folder)


if __name__ == "__main__":
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        try:
            with redirect_stdout(sys.stderr):
                answer = {"value": globals()[function](*arguments)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), flush=True)
