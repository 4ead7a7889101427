"""Ray's own examples, with `tuneyard.Tuner` in the place of Ray's."""

import runpy
import sys
from pathlib import Path

import pytest
import ray
from ray import tune
from support.running import status

import tuneyard

EXAMPLES = Path(ray.__file__).parent / "tune" / "examples"
RUNNING = {
    "tune_basic_example": 10,
    "custom_func_checkpointing": 5,
    "optuna_define_by_run_example": 10,
    "optuna_example": 10,
    "optuna_multiobjective_example": 10,
    "pbt_function": 8,
    "pbt_example": 8,
    "async_hyperband_example": 20,
    "logging_example": 5,
    "custom_checkpointing_with_callback": 3,
    "lightgbm_example": 4,
}
"""With the number of results of each one's smoke test."""
REFUSED = {
    "hyperband_example": "HyperBandScheduler",
    "hyperband_function_example": "HyperBandScheduler",
}


def run_example(name, monkeypatch, tmp_path):
    """On the tests' cluster, with reused actors, and with fewer epochs where there are 100."""
    grids = []

    class Swapped(tuneyard.Tuner):
        def fit(self):
            self._flags |= {"mlflow": "off", "output": tmp_path / "s"}
            self._flags |= {"stop": 4} if "optuna" in name else {}
            self._arguments[2].reuse_actors = True
            grids.append(super().fit())
            return grids[-1]

    monkeypatch.setattr(tune, "Tuner", Swapped)
    monkeypatch.setattr(ray, "init", lambda **options: None)
    monkeypatch.setattr(sys, "argv", [name, "--smoke-test"])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    return grids


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNNING)
def test_rays_own_example_runs(name, ray_cluster, monkeypatch, tmp_path):
    (grid,) = run_example(name, monkeypatch, tmp_path)
    assert (len(grid), grid.num_terminated, grid.errors) == (RUNNING[name], RUNNING[name], [])
    assert status(grid.experiment_path)["state"] == "finished"


@pytest.mark.parametrize("name", REFUSED)
def test_rays_other_example_is_refused_by_name(name, monkeypatch, tmp_path):
    with pytest.raises(tuneyard.InputError, match=REFUSED[name]):
        run_example(name, monkeypatch, tmp_path)
