"""Which backend a search takes on a GPU. Stand-ins answer for the processes that hold the card."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tuneyard.core.domains import Choice, Normal, Range, extremes
from tuneyard.engine import preflight
from tuneyard.engine.cluster import Cluster
from tuneyard.engine.resources import Node
from tuneyard.spec.search_spec import Code, SearchSpec
from tuneyard.store.folder import SearchFolder


@pytest.mark.parametrize(
    ("see_the_card", "model_problem", "backend", "gpus"),
    [
        (["jax", "tensorflow"], None, "jax", 1),
        (["jax", "tensorflow"], "It has a train_step.", "tensorflow", 1),
        (["tensorflow"], None, "tensorflow", 1),
        (["jax"], "It has a train_step.", "tensorflow", 0),
        ([], None, "tensorflow", 0),
    ],
)
def test_first_backend_that_can_use_the_gpu_and_run_the_model_is_taken(
    see_the_card, model_problem, backend, gpus, monkeypatch, tmp_path
):
    def answer(question, job, options, waiting):
        if question is not preflight.try_gpus:
            return model_problem
        return None if job.spec.backend in see_the_card else f"Install {job.spec.backend}."

    monkeypatch.setattr(preflight, "_ask", answer)
    monkeypatch.setattr("tuneyard.engine.cluster.this_machine", lambda: Node(cpus=2, gpus=1))
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr(Cluster, "start", lambda *args: None)
    code = Code(trainable="t:T", kind="keras", model="m:M")
    spec = SearchSpec(id="", space="", code=code, params={}, backend="tensorflow")
    warnings = []
    signals = SimpleNamespace(install=lambda: None)
    cluster = Cluster(spec, tmp_path, ExitStack(), signals, warnings.append)
    job = preflight.make_job(cluster, SearchFolder(tmp_path / "s"), None, dry_run=False)
    job = preflight.check_gpus(cluster, job, ["jax", "tensorflow"])
    assert (job.spec.backend, job.gpus) == (backend, gpus)
    assert warnings == [f"The model does not run on jax. {model_problem}"] * bool(model_problem)
    if not gpus:
        missing = "tensorflow" if see_the_card else "jax"
        assert cluster.resources.notices == [f"Trials run on the CPU. Install {missing}."]


def test_a_model_is_tried_with_every_listed_value_and_both_ends_of_each_range():
    params = {
        "block": Choice(values=["a", "b", "c"]),
        "depth": Range(low=1, high=4, integer=True),
        "noise": Normal(mean=0.5, sd=1),
    }
    tried = [tuple(config.values()) for config in extremes(params)]
    assert repr(tried) == repr([("a", 1, 0.5), ("b", 4, 0.5), ("c", 1, 0.5)])
