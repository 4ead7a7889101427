"""What fits where, decided without Ray."""

import socket
import time

import pytest
from support.running import WALK
from support.simulation import make_spec

import tuneyard
from tuneyard.core.scratch import scratch_folder, scratch_path
from tuneyard.engine import ray_executor as tuner
from tuneyard.engine.cluster import is_idle_monitor, joined
from tuneyard.engine.job import Job, needed_files
from tuneyard.engine.resources import Node, allot, trials_at_once
from tuneyard.engine.worker import Heartbeat
from tuneyard.errors import InputError

HEAD, SMALL, LARGE = Node(cpus=0, gpus=0), Node(cpus=8, gpus=1), Node(cpus=32, gpus=8)


@pytest.mark.parametrize(
    ("flags", "nodes", "concurrency"),
    [
        ({"distributed": True}, 3, 1),
        ({"num_nodes": 2}, 2, 2),  # The large node has room for eight, but only two partners.
        ({"distributed": True, "gpu": 2}, 1, 4),
        ({"num_nodes": 2, "gpu": 0.5}, 2, 4),
        ({"gpu": 0.4}, 1, 20),  # Two to a card, and not two and a half.
    ],
)
def test_as_many_trials_run_as_the_nodes_can_place(flags, nodes, concurrency):
    given = allot(make_spec(**flags), [HEAD, SMALL, SMALL, LARGE], local=False)
    assert (given.nodes, given.concurrency) == (nodes, concurrency)


@pytest.mark.parametrize(
    ("flags", "local", "message"),
    [
        ({"num_nodes": 2, "gpu": 2}, False, "needs 2 nodes with 1 CPUs and 2 GPUs.* has 1"),
        ({"num_nodes": 2}, True, "Add --address"),
        ({"gpu": 1.5}, False, "whole number"),
    ],
)
def test_trial_that_cannot_be_placed_is_refused(flags, local, message):
    with pytest.raises(InputError, match=message):
        allot(make_spec(**flags), [LARGE] if local else [SMALL, LARGE], local)


def test_concurrency_follows_the_nodes_and_keeps_an_autoscaler_supplied():
    spec = make_spec(gpu=1)
    given = allot(spec, [HEAD], local=False, autoscales=True)
    clusters = [[HEAD], [HEAD, SMALL], [HEAD, SMALL, LARGE]]
    assert [trials_at_once(spec, given, nodes) for nodes in clusters] == [1, 1, 9]
    assert [trials_at_once(spec, given, nodes, True) for nodes in clusters] == [1, 2, 12]
    capped = make_spec(gpu=1, concurrency=4)
    assert [trials_at_once(capped, given, nodes) for nodes in clusters] == [1, 1, 4]
    assert [trials_at_once(capped, given, nodes, True) for nodes in clusters] == [4, 4, 4]


def test_scaled_down_cluster_does_not_put_trials_on_the_cpu_unnoticed():
    (notice,) = allot(make_spec(), [HEAD], local=False, autoscales=True).notices
    assert "run on the CPU" in notice


def test_monitor_of_a_fixed_cluster_is_not_taken_for_an_autoscaler():
    idle = ["python", "-u", "/lib/ray/autoscaler/v2/monitor.py", "--gcs-address=10.0.0.1:6379"]
    assert is_idle_monitor(idle, "6379")
    assert not is_idle_monitor(idle, "6380")
    assert not is_idle_monitor([*idle, "--autoscaling-config=cluster.yaml"], "6379")


def test_epoch_on_a_dead_node_has_not_outrun_its_timeout(monkeypatch):
    monkeypatch.setattr(tuner, "live_nodes", lambda: [Node(1, 0, id="alive")])
    long_ago = time.time() - 100
    assert tuner._outran(Heartbeat(started_at=long_ago, node="alive"), timeout=10)
    assert not tuner._outran(Heartbeat(started_at=long_ago, node="dead"), timeout=10)


@pytest.mark.parametrize("space", ["a", WALK])
@pytest.mark.parametrize("flags", [{"distributed": True}, {"num_nodes": 2}])
def test_only_transformers_span_nodes(space, flags):
    with pytest.raises(InputError, match=f"--{next(iter(flags))} spreads one transformer trial"):
        tuneyard.search(space, **flags)


def test_address_that_is_no_head_node_is_refused_before_ray_tries_it(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        for scheme, fix in {"": "--address local", "ray://": "http://HEAD:8265"}.items():
            with (
                pytest.raises(InputError, match=fix),
                joined(f"{scheme}127.0.0.1:{port}", tmp_path),
            ):
                pass


def test_nodes_are_sent_linked_weights_notebook_classes_and_sibling_modules(tmp_path):
    (tmp_path / "data/pretrained").mkdir(parents=True)
    (tmp_path / "code").mkdir()
    for name in ("weights", "model.pickle", "auth_token", "code/walk.py", "code/drift.py"):
        (tmp_path / name).write_text(name)
    (tmp_path / "data/pretrained/model.safetensors").symlink_to(tmp_path / "weights")
    job = Job(spec=make_spec(), output="s", scratch=tmp_path, space_file=WALK, gpus=0)
    assert sorted(needed_files(job)) == [
        *("code/drift.py", "code/walk.py", "data/pretrained/model.safetensors", "model.pickle")
    ]


def test_nodes_copy_stays_while_anyone_uses_it_and_an_abandoned_one_is_swept(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    abandoned = scratch_path("killed")
    abandoned.mkdir()
    (abandoned / "lock").touch()
    with scratch_folder("shared") as first:
        (first / "rows").touch()
        with scratch_folder("shared") as second:
            assert (second / "rows").exists()
        assert list(tmp_path.iterdir()) == [first]
    assert not list(tmp_path.iterdir())
