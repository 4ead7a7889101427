"""A two-node Ray cluster on loopback, for searches that run in a subprocess.

`ray_cluster` may keep Ray initialised in the pytest process, so this one lives outside it.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

SUPPORT = Path(__file__).parent
KEYS = {"AWS_ACCESS_KEY_ID": "dummy-key-id", "AWS_SECRET_ACCESS_KEY": "dummy-secret-key"}
AWS = KEYS | {"AWS_EC2_METADATA_DISABLED": "true", "AWS_REGION": "us-east-1"}


@dataclass
class TwoNodes:
    """Nodes `head` and `second`, with two CPUs and two logical GPUs each.

    They can read neither the checkout nor `private`, which holds the driver's temporary files.
    Any `tmp_path` counts as a shared disk. A test that removes a node puts it back.
    """

    env: dict[str, str]
    """The whole environment for a driver."""
    folder: Path
    """Holds each node's temporary folder, under the node's name."""
    private: Path
    server: subprocess.Popen
    address: str = ""

    def ask(self, method, *arguments):
        """Calls a method of `support.nodes.Nodes`."""
        print(json.dumps([method, *arguments]), file=self.server.stdin, flush=True)
        answer = self.server.stdout.readline()
        assert answer, (self.folder / "log").read_text()
        return json.loads(answer)


@pytest.fixture(scope="session")
def two_nodes():
    from tuneyard.engine.cluster import private_settings

    # Ray's sockets go here, and their paths must be short.
    with tempfile.TemporaryDirectory(prefix="nodes", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        private = folder / "driver"
        for made in (private, folder / "ray"):
            made.mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
            patch.delenv("RAY_AUTH_TOKEN_PATH", raising=False)
            common = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")}
            common |= private_settings(folder) | AWS
        common |= {"RAY_AUTH_MODE": "token", "RAY_TMPDIR": name}
        site = shutil.copytree(SUPPORT / "node_site", folder / "site")
        for_nodes = {
            "PYTHONPATH": str(site),
            "HIDDEN_FROM_NODES": os.pathsep.join([str(SUPPORT.parents[1]), str(private)]),
            # A dead node is noticed in seconds.
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_failure_threshold": "3",
        }
        program = [sys.executable, shutil.copy(SUPPORT / "nodes.py", folder), name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            (folder / "log").open("w") as log,
            subprocess.Popen(
                program, env=common | for_nodes, cwd=folder, stderr=log, **pipes
            ) as server,
        ):
            nodes = TwoNodes(common | {"TMPDIR": str(private)}, folder, private, server)
            nodes.address = nodes.ask("add", "head", 2)
            nodes.ask("add", "second", 2)
            yield nodes
