"""A program that runs a Ray cluster on loopback, until its standard input closes.

Each line of input is a JSON list: a method of `Nodes` and its arguments. Each gets a JSON answer.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from ray._raylet import GcsClient
from ray.cluster_utils import Cluster


class Nodes:
    def __init__(self, folder):
        self._folder, self._cluster, self._nodes = folder, Cluster(), {}

    def add(self, name, gpus):
        """Each node has a temporary folder of its own, and its name in TEST_NODE."""
        (self._folder / name).mkdir(exist_ok=True)
        os.environ |= {"TMPDIR": str(self._folder / name), "TEST_NODE": name}
        head = {} if self._nodes else {"include_dashboard": False, "no_monitor": True}
        self._nodes[name] = self._cluster.add_node(num_cpus=2, num_gpus=gpus, **head)
        return self._cluster.address

    def kill(self, name):
        """As a power cut would: every process at once, with no goodbye."""
        started = [info.process for _, (info, *_) in self._nodes[name].all_processes.items()]
        kill_families([psutil.Process(process.pid) for process in started])

    def remove(self, name):
        self._cluster.remove_node(self._nodes.pop(name))

    def announce_autoscaler(self, present):
        """Leaves the mark that KubeRay's autoscaler does. Nothing here adds a node by itself."""
        store, key = GcsClient(self._cluster.address), b"AutoscalerMetricsAddress"
        if present:
            store.internal_kv_put(key, b"127.0.0.1:9", True, None)
        else:
            store.internal_kv_del(key, False, None)


def kill_families(parents):
    processes = list(parents)
    for parent in parents:
        with suppress(psutil.Error):
            processes += parent.children(recursive=True)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    nodes = Nodes(Path(sys.argv[1]))
    try:
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            print(json.dumps(getattr(nodes, method)(*arguments)), file=answers)
    finally:
        kill_families(psutil.Process().children())
        sys.stderr.flush()
    os._exit(0)
