"""Runs each script under Ray Tune and under Tuneyard, and compares what a user can see.

Only the quick scripts run by default. To run them all:

    TUNEYARD_DIFFERENTIAL=all pytest tests/differential
"""

import ast
import inspect
import os
import signal
from collections import defaultdict

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter
from ray.tune.search.optuna import OptunaSearch

import tuneyard
from differential import experiment_scripts, run_scripts, search_scripts, trial_scripts
from differential.harness import SCRIPTS, Api
from differential.views import leaves

EVERY_SCRIPT = os.environ.get("TUNEYARD_DIFFERENTIAL") == "all"

# Each of Ray's entry points, the name by which scripts call it, and the arguments that Tuneyard
# refuses unless they are left at their defaults.
ENTRY_POINTS = [
    (tune.TuneConfig, "fit", {"chdir_to_trial_dir"}),
    (tune.RunConfig, "fit", {"storage_filesystem", "local_dir"}),
    (tune.CheckpointConfig, "CheckpointConfig", set()),
    (tune.FailureConfig, "FailureConfig", set()),
    (ASHAScheduler, "ASHAScheduler", {"brackets", "stop_last_trials"}),
    (PopulationBasedTraining, "PopulationBasedTraining", {"custom_explore_fn"}),
    (BasicVariantGenerator, "BasicVariantGenerator", set()),
    (OptunaSearch, "OptunaSearch", {"storage"}),
    (ConcurrencyLimiter, "ConcurrencyLimiter", {"batch"}),
    (tune.Tuner.restore, "restore", {"storage_filesystem", "resume_unfinished"}),
    (tune.run, "run", {"storage_filesystem", "local_dir", "chdir_to_trial_dir", "export_formats"}),
]


@pytest.fixture(autouse=True)
def signal_handlers():
    """Ray's Tuner leaves its own behind, and a later test could then not be interrupted."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGUSR1)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SCRIPTS if EVERY_SCRIPT or SCRIPTS[name].quick])
def test_script_sees_the_same_under_ray_and_tuneyard(name, ray_cluster, tmp_path):
    script = SCRIPTS[name]
    under_ray = script.run(Api(tune, tmp_path / "ray"))
    stated = {key: under_ray[key] for key in script.expected}
    assert leaves(stated) == leaves(script.expected), "Ray did not do what the script expects."

    under_tuneyard = script.run(Api(tuneyard, tmp_path / "tuneyard", mlflow="off"))
    assert leaves(under_tuneyard) == leaves(under_ray)


@pytest.fixture(scope="module")
def passed_keywords():
    """The keyword arguments in the scripts' source, by the name of what is called."""
    passed = defaultdict(set)
    for module in (experiment_scripts, run_scripts, search_scripts, trial_scripts):
        for node in ast.walk(ast.parse(inspect.getsource(module))):
            if isinstance(node, ast.Call):
                called = ast.unparse(node.func).rpartition(".")[2]
                passed[called] |= {keyword.arg for keyword in node.keywords}
    return passed


@pytest.mark.parametrize(
    ("entry", "called", "refused"), ENTRY_POINTS, ids=[row[0].__name__ for row in ENTRY_POINTS]
)
def test_every_argument_is_in_a_script_or_refused(entry, called, refused, passed_keywords):
    public = {name for name in inspect.signature(entry).parameters if not name.startswith("_")}
    assert public - passed_keywords[called] == refused


def test_views_tell_number_types_apart_and_match_nan():
    assert leaves({"score": [float("nan")]}) == leaves({"score": [float("nan")]})
    assert leaves({"score": 1}) != leaves({"score": 1.0}) != leaves({"score": True})
