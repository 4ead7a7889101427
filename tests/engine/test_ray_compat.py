"""Fails when Ray changes an undocumented part that Tuneyard relies on."""

import json
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from support.running import WALK

from tuneyard.engine import pickling, ray_compat

# In a process of its own, which has no other cluster and has imported nothing yet.
PROBE = """
import json, os, subprocess, sys, time, urllib.request
from contextlib import suppress
from pathlib import Path

import psutil, ray, tuneyard
from tuneyard.engine import ray_compat
from tuneyard.engine.cluster import local_ray, private_settings

seen = {"detected": ray_compat.detected_resources()}
with local_ray(Path.cwd(), include_dashboard=True) as context:
    seen["found"] = [ray.cluster_resources().get(name, 0) for name in ("CPU", "GPU")]
    seen["node"] = ray.util.get_node_ip_address()
    seen["head"] = ray_compat.started_the_head()
    seen["head id"] = ray_compat.head_node_id() == ray.get_runtime_context().get_node_id()
    ray_compat.kv_put("key", "value", namespace="test")
    seen["stored"] = [ray_compat.kv_get("key", namespace="test").decode()]
    ray_compat.kv_delete("key", namespace="test")
    seen["stored"].append(ray_compat.kv_get("key", namespace="test"))
    tuneyard.search(sys.argv[1], trials=1, stop=1, mlflow="off", output="s")
    seen["imported"] = sorted({"mlflow"} & set(sys.modules))
    seen["page"] = urllib.request.urlopen(f"http://{context.dashboard_url}").status
    ray_start = "from tuneyard.engine import ray_compat; ray_compat.run_command_line()"
    options = ["--block", "--node-ip-address=127.0.0.1", "--dashboard-agent-listen-port=0"]
    options += [f"--address={ray.get_runtime_context().gcs_address}"]
    variables = os.environ | private_settings(Path.cwd())
    second = psutil.Popen([sys.executable, "-c", ray_start, "start", *options], env=variables)
    while len(ray.nodes()) < 2 and second.poll() is None:
        time.sleep(0.1)
    seen["nodes"] = [node["NodeManagerAddress"] for node in ray.nodes()]
    for process in [second, *second.children(recursive=True)] if second.poll() is None else []:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    second.wait()
    children = psutil.Process().children()
    seen["commands"] = [" ".join(child.cmdline()[:3]) for child in children]
seen["left"] = len(psutil.wait_procs(children, timeout=5)[1])
Path("seen.json").write_text(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    subprocess.run([sys.executable, "-c", PROBE, WALK], cwd=folder, check=True, timeout=180)
    return json.loads((folder / "seen.json").read_text())


@pytest.mark.slow
def test_resources_are_counted_as_ray_counts_them(seen):
    assert seen["detected"] == seen["found"]


@pytest.mark.slow
def test_cluster_is_ours_and_on_loopback(seen):
    assert (seen["head"], seen["head id"], seen["node"]) == (True, True, "127.0.0.1")


@pytest.mark.slow
def test_second_node_joins_on_loopback(seen):
    assert seen["nodes"] == ["127.0.0.1", "127.0.0.1"]


@pytest.mark.slow
def test_key_value_store(seen):
    assert seen["stored"] == ["value", None]


@pytest.mark.slow
def test_dashboard_is_up_once_ray_has_started(seen):
    assert seen["page"] == 200


@pytest.mark.slow
def test_start_leaves_out_what_is_not_needed(seen):
    assert seen["imported"] == []
    assert any("raylet" in command for command in seen["commands"])
    assert not any("log_monitor" in command for command in seen["commands"])


@pytest.mark.slow
def test_no_process_is_left(seen):
    assert seen["left"] == 0


def test_trainable_takes_its_folder_and_its_step_count_and_pickles_a_dict(tmp_path):
    class Saving(tune.Trainable):
        def save_checkpoint(self, checkpoint_dir):
            return {"at": self.iteration}

    with ray_compat.loopback_only():
        instance = type("Placed", (Saving,), ray_compat.own_logdir(str(tmp_path)))()
    ray_compat.set_iteration(instance, 7)
    instance.save(str(tmp_path))
    assert instance.logdir == str(tmp_path)
    assert pickle.loads((tmp_path / ray_compat.DICT_CHECKPOINT).read_bytes()) == {"at": 7}


def test_tunes_functions_ask_the_session():
    reports = []
    session = SimpleNamespace(loaded_checkpoint="saved", trial_id="t", world_rank=None)
    session.report = lambda metrics, checkpoint: reports.append(metrics)
    with ray_compat.tune_session(session):
        tune.report({"a": 1})
        assert (tune.get_checkpoint(), tune.get_context().get_trial_id()) == ("saved", "t")
    assert reports == [{"a": 1}]


@pytest.mark.parametrize("code", [lambda config: 0, tune.Trainable])
def test_resources_are_found_on_functions_and_classes(code):
    asked = ray_compat.requested_resources(tune.with_resources(code, {"cpu": 3}), {}, False)
    assert asked.bundles == [{"CPU": 3}]


def test_parameters_are_pickled_by_value():
    pickled = pickling.pickled(tune.with_parameters(lambda config, data: data, data=[4]))
    assert pickle.loads(pickled)({}) == [4] and b"_ParameterRegistry" not in pickled


def test_schedulers_arguments_are_read_back():
    read = ray_compat.settings_of(ASHAScheduler(max_t=50, grace_period=3, reduction_factor=2))
    assert (read["max_t"], read["grace_period"], read["reduction_factor"]) == (50, 3, 2)


def test_ray_is_started_with_any_free_port_for_its_agent():
    from ray._private import parameter

    assert parameter.RayParams().dashboard_agent_listen_port == 52365
    with ray_compat.starting(dashboard=False):
        assert parameter.RayParams().dashboard_agent_listen_port == 0
