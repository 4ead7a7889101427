"""The worker, driven as Ray drives it."""

import logging
import os
import shutil

import pytest
from support.running import WALK
from support.simulation import make_folder, make_spec

from tuneyard.decisions.records import Checkpoint
from tuneyard.decisions.tasks import TaskResult, TrialTask
from tuneyard.decisions.trial import Trial
from tuneyard.engine.job import Job
from tuneyard.engine.ray_worker import RayWorker
from tuneyard.engine.training import Training
from tuneyard.spec.search_spec import Code

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]


@pytest.fixture
def work(tmp_path, monkeypatch):
    # A worker sets up its process. This one is put back afterwards.
    for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, os.environ.get(name, "1"))
    monkeypatch.setattr(RayWorker, "_setup_logdir", lambda worker: None)

    shutil.copytree(WALK.parent, tmp_path / "code")

    def config(output, gpus=0, checkpoint=None, fault="none"):
        spec = make_spec(code=Code(trainable="walk:Walk"), schedule="random")
        job = Job(spec=spec, output=str(output), scratch=tmp_path, space_file=WALK, gpus=gpus)
        settings = {"lr": 0.1, "fault": fault, "log": "", "pause": 0}
        trial = Trial(0, settings, 0, 0, checkpoints=[checkpoint] if checkpoint else [])
        task = TrialTask(task="train", trial=trial)
        return {"job": job.model_dump_json(), "task": task.model_dump_json(), "driver": "0 none"}

    return config


def step(worker):
    return TaskResult.model_validate_json(worker.step()["outcome"])


def test_node_without_the_folder_does_not_call_its_checkpoints_damaged(work, tmp_path):
    saved = Checkpoint(name="t0-e2", epoch=2, checksums={"best": "0", "last": "0"})
    report = step(RayWorker(work(tmp_path / "not mounted", checkpoint=saved)))
    assert report.damaged is None and "does not see" in report.fatal


@pytest.mark.parametrize(("gpus", "exits"), [(0, []), (1, [0])])
def test_failure_on_a_gpu_retires_the_worker(work, tmp_path, monkeypatch, gpus, exits):
    config, exited = work(make_folder(tmp_path / "s").path, gpus, fault="raise"), []
    worker = RayWorker(config)
    assert "the walk fell over" in step(worker).epochs.error
    monkeypatch.setattr(os, "_exit", exited.append)
    worker.reset_config(config)
    assert exited == exits


def test_warning_that_a_model_logs_goes_to_the_driver(work, tmp_path, monkeypatch):
    def advance(training, stretch):
        logging.getLogger("tuneyard.models.any").warning("No bf16.")
        logging.getLogger("tuneyard.models.any").info("Loaded.")

    monkeypatch.setattr(Training, "advance", advance)
    assert step(RayWorker(work(make_folder(tmp_path / "s").path))).notices == ["No bf16."]
