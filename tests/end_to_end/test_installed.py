"""The program as it is installed from a wheel, with its own Ray cluster and dashboard."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support.running import ROOT, status

pytestmark = pytest.mark.slow

LOOPBACK = ("127.", "::1", "::ffff:127.")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    of_searches = ("results", "mlflow.db", "mlartifacts", "mlruns")
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", *of_searches)
    source = shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=ignored)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
    ]
    subprocess.run([*pip, "--target", folder / "site", source], check=True, capture_output=True)
    return folder / "site"


@pytest.fixture(scope="module")
def watched(installed, tmp_path_factory):
    """Runs `a` among the user's namesake modules, and notes every socket that it opens.

    Web requests are sent to a proxy that never answers, so that any attempt shows.
    """
    folder = tmp_path_factory.mktemp("user")
    (folder / "data").mkdir()
    for name in ("models.py", "data/__init__.py"):
        (folder / name).write_text("raise RuntimeError('the user did not ask for this import')")
    with socket.create_server(("127.0.0.1", 0)) as proxy, (folder / "output").open("w") as output:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {k: v for k, v in os.environ.items() if not k.startswith(("MLFLOW_", "RAY_"))}
        env |= {"PYTHONPATH": str(installed), "HOME": str(tmp_path_factory.mktemp("home"))}
        env |= {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}
        # MLflow's own reports are off under these, which would hide a missing setting of ours.
        env = {
            k: v for k, v in env.items() if k not in ("CI", "PYTEST_CURRENT_TEST", "GITHUB_ACTIONS")
        }
        command = [installed / "bin/tuneyard", "a", "--gpu", "64", "--stop", "5", "--lr", "0.003"]
        process = psutil.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
        addresses, family, page = set(), set(), None
        while process.poll() is None:
            with suppress(psutil.Error):
                for member in [process, *process.children(recursive=True)]:
                    family.add(member)
                    for connection in member.net_connections():
                        addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
            printed = (folder / "output").read_text()
            if page is None and (found := re.search(r"Ray dashboard: (\S+)", printed)):
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                page = opener.open(found[1], timeout=30).read().decode()
            time.sleep(0.5)
        proxy.setblocking(False)
        requests = []
        with suppress(BlockingIOError):
            requests.append(proxy.accept()[0].recv(200))
    assert process.returncode == 0, (folder / "output").read_text()
    return {
        "folder": folder,
        "addresses": addresses,
        "requests": requests,
        "family": family,
        "page": page,
    }


def test_installed_program_runs_beside_the_users_own_models_and_data(watched, installed):
    (search,) = (watched["folder"] / "results").iterdir()
    assert status(search)["state"] == "finished"
    packages = {path.name for path in installed.iterdir() if path.suffix != ".dist-info"}
    assert packages == {"bin", "tuneyard"}
    left = {path.name for path in Path(watched["folder"]).iterdir()} - {
        "data",
        "models.py",
        "output",
    }
    assert left == {"results", "mlflow.db", "mlartifacts"}


def test_search_stays_on_loopback_and_leaves_no_process(watched):
    assert watched["addresses"]
    assert [ip for ip in watched["addresses"] if not ip.startswith(LOOPBACK)] == []
    assert watched["requests"] == []
    assert [
        p for p in watched["family"] if p.is_running() and p.status() != psutil.STATUS_ZOMBIE
    ] == []


def test_output_has_the_dashboard_the_gpu_notice_twice_and_no_noise(watched):
    printed = (watched["folder"] / "output").read_text()
    assert "Ray Dashboard" in watched["page"]
    assert printed.count("--gpu 64 asks for") == 2
    assert "Winner: trial" in printed and "trivial" in printed
    assert not re.search(r"\x1b|pid=|absl|oneDNN|INFO|Traceback|Warning: MLflow", printed), printed
