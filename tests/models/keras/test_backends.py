"""The choice of a backend, and the other tests of Keras models once more, on JAX."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.running import ROOT, WALK

from tuneyard import InputError
from tuneyard.engine.plan import plan_new, plan_resume
from tuneyard.spec.space import find_space

CONTRACT = [
    *(f"tests/models/keras/test_{name}.py" for name in ("trainer", "own_models", "predictor")),
    *("tests/models/keras/test_dropout.py", "tests/devices/test_keras.py"),
]
QUICK_COMPILING = {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false",
}
"""These tests spend their time compiling. The end-to-end ones run JAX as users do."""
OWN = """
from tuneyard import KerasModel, SearchSpace
class Own(KerasModel):
    def build(self, config):
        import %s
SPACE = SearchSpace(model=Own)
"""


@pytest.mark.slow
def test_jax_keeps_the_runners_contract_without_tensorflow(tmp_path):
    """Keras fixes its backend for the life of a process."""
    program = "import sys, pytest; sys.modules['tensorflow'] = None; sys.exit(pytest.main())"
    # Which trials share a compiled epoch is decided outside the runners.
    options = ["-q", "-p", "no:cacheprovider", "-k", "not reused_trainer_equals"]
    options += ["--junitxml", tmp_path / "results.xml"]
    done = subprocess.run(
        [sys.executable, "-c", program, *options, *CONTRACT],
        cwd=ROOT,
        env=os.environ | QUICK_COMPILING | {"KERAS_BACKEND": "jax"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr

    cases = list(ElementTree.parse(tmp_path / "results.xml").iter("testcase"))
    passed = {case.get("classname") for case in cases if case.find("skipped") is None}
    assert passed == {file.removesuffix(".py").replace("/", ".") for file in CONTRACT}
    reasons = {skipped.get("message") for case in cases for skipped in case.iter("skipped")}
    assert reasons <= {"TensorFlow only", "Rows are copied to the GPU."}


@pytest.fixture
def plan(shop_files, tmp_path_factory):
    def planned(space, **flags):
        if space in ("keras", "tensorflow"):
            Path("own.py").write_text(OWN % space)
            space = "own.py"
        flags |= {"data": shop_files["data"], "target": "rent"}
        return plan_new(find_space(space), flags, tmp_path_factory.mktemp("scratch"))

    return planned


@pytest.mark.parametrize(
    ("space", "flag", "on_cpu", "on_gpu"),
    [
        ("a", "auto", "jax", ["jax", "tensorflow"]),
        ("a", "tensorflow", "tensorflow", ["tensorflow"]),
        ("keras", "auto", "tensorflow", ["jax", "tensorflow"]),
        ("keras", "jax", "jax", ["jax"]),
        ("tensorflow", "auto", "tensorflow", ["tensorflow"]),
    ],
)
def test_backend_follows_the_flag_and_the_models_code(plan, space, flag, on_cpu, on_gpu):
    planned = plan(space, backend=flag)
    assert (planned.spec.backend, planned.gpu_backends) == (on_cpu, on_gpu)


def test_missing_backend_is_passed_over_or_named(plan, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    assert plan("keras").spec.backend == "jax"
    with pytest.raises(InputError, match=r"pip install .*\[tensorflow\]"):
        plan("a", backend="tensorflow")


def test_search_keeps_its_backend(plan, tmp_path_factory):
    begun = plan("a", backend="tensorflow")
    with begun.folder.lock():
        begun.write()

    def resume(**flags):
        return plan_resume(begun.folder, None, flags, tmp_path_factory.mktemp("scratch")).spec

    assert resume() == resume(backend="auto") == resume(backend="tensorflow") == begun.spec
    with pytest.raises(InputError, match="--backend jax conflicts"):
        resume(backend="jax")


def test_other_searches_refuse_the_flag(tmp_path):
    with pytest.raises(InputError, match="--backend chooses what runs a Keras model"):
        plan_new(find_space(WALK), {"backend": "jax"}, tmp_path)
