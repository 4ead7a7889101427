"""What a team has: a Ray cluster of three hosts, a host with S3 and MLflow, and a laptop."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

from hosts.network import ADDRESSES, wait_until
from support.cluster import AWS
from support.running import ROOT, SPACES, program
from support.s3 import _SERVER as MOTO

DASHBOARD = f"http://{ADDRESSES['head']}:8265"
S3 = f"http://{ADDRESSES['service']}:9000"
MLFLOW = f"http://{ADDRESSES['service']}:5000"
BUCKET = "s3://searches"
CPUS = 2
USER_FILES = [
    *Path(__file__).with_name("user").glob("*.py"),
    SPACES / "walk.py",
    SPACES / "drift.py",
]


def environment():
    """Every host's whole environment, with a new token."""
    return AWS | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "LANG": "C.UTF-8",
        "AWS_ENDPOINT_URL": S3,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Nothing tries to reach an outside address.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "HF_HUB_OFFLINE": "1",
        "DO_NOT_TRACK": "true",
        # A host is dead after about 25 s of silence. Less could be a live one on a busy machine.
        "RAY_health_check_period_ms": "2000",
        "RAY_health_check_timeout_ms": "5000",
        "RAY_health_check_failure_threshold": "4",
        # All hosts share this machine's cores.
        "RAY_worker_niceness": "0",
        "OMP_WAIT_POLICY": "PASSIVE",
        "OPENBLAS_THREAD_TIMEOUT": "4",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }


def tuneyard(host, *arguments, **options):
    return host.run(*program(*arguments), **options)


def copy_user_files(host):
    for file in USER_FILES:
        shutil.copy(file, host.work)


class Team:
    def __init__(self, hosts):
        self.head, self.service, self.laptop = hosts["head"], hosts["service"], hosts["laptop"]
        self.workers = [hosts["worker1"], hosts["worker2"]]
        self.cluster = [self.head, *self.workers]

    def start(self):
        service, at = self.service, self.service.address
        service.start("s3", "python", "-c", MOTO, "-H", at, "-p", 9000)
        service.start(
            *("mlflow", "mlflow", "server", "--host", at, "--port", 5000, "--workers", 1),
            *("--allowed-hosts", f"{at}:5000", "--backend-store-uri", "sqlite:////tmp/mlflow.db"),
            *("--serve-artifacts", "--artifacts-destination", "/tmp/artifacts"),
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        observer = ["env", f"PYTHONPATH={ROOT}:{ROOT / 'tests'}", "python", "-m", "hosts.observer"]
        self._observer = service.start("observer", *observer, **pipes)
        for host in self.cluster:
            self._start_ray(host)
        for url in (S3, f"{MLFLOW}/health"):
            wait_until(lambda url=url: self.ask("answers", url), f"{url} answers", 180)
        self.ask("make_bucket")

    def _start_ray(self, host):
        # Without this file, Ray's dashboard queries the clouds' metadata addresses.
        (host.home / "ray_bootstrap_config.yaml").write_text("{}\n")
        flags = ["--node-ip-address", host.address, "--num-cpus", CPUS, "--num-gpus", 0]
        flags += ["--object-store-memory", 200 * 2**20]
        if host is self.head:
            flags += ["--head", "--port", 6379, "--dashboard-host", host.address]
        else:
            flags += ["--address", f"{self.head.address}:6379"]
        code = host.start("ray", "ray", "start", *flags).wait(300)
        assert code == 0, (host.disk / "ray.log").read_text()
        wait_until(lambda: self.is_alive(host), f"{host.name} has joined", 180)

    def restart_ray(self, host):
        """Joins a worker again. Its old raylet exits on learning that it was declared dead."""
        wait_until(lambda: not host.processes("raylet/raylet"), "the old raylet has exited", 180)
        self._start_ray(host)

    def is_alive(self, host):
        return host.address in self.ask("live_nodes")

    def ask(self, function, *arguments):
        """Calls a function of `hosts.observer`, on the service host."""
        print(json.dumps([function, *arguments]), file=self._observer.stdin, flush=True)
        line = self._observer.stdout.readline()
        assert line, (self.service.disk / "observer.log").read_text()
        answer = json.loads(line)
        assert "error" not in answer, answer["error"]
        return answer["value"]

    def hold_trials_from(self, number):
        """Sets every node's gate: see `user/gate.py`."""
        for host in self.cluster:
            (staged := host.disk / "gate.new").write_text(str(number))
            staged.replace(host.disk / "gate")

    def open_gates(self):
        self.hold_trials_from(sys.maxsize)

    def arrivals(self, host):
        """The trials that have waited at the host's gate, in order."""
        file = host.disk / "arrivals"
        return [*map(int, file.read_text().split())] if file.exists() else []

    def reset(self):
        """Undoes what a test did, even one that failed halfway."""
        for host in [self.laptop, *self.workers]:
            host.restore_cable()
        self.ask("stop_jobs")
        wait_until(lambda: self.ask("is_idle"), "no job runs", 180)
        for host in self.workers:
            if not self.is_alive(host):
                self.restart_ray(host)
        self.open_gates()
        for host in self.cluster:
            (host.disk / "arrivals").unlink(missing_ok=True)
        shutil.rmtree(self.laptop.work)
        self.laptop.work.mkdir()
