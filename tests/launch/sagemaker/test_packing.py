"""The package, the requirements and the files that a job gets."""

import subprocess
import sys
import zipfile
from importlib import metadata
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from support.running import ROOT

from tuneyard.core.flags import SourceFlags
from tuneyard.core.registry import family_named
from tuneyard.core.s3 import place
from tuneyard.errors import InputError
from tuneyard.launch.sagemaker.packing import (
    check_public,
    needed_libraries,
    zip_package,
)
from tuneyard.service.inputs import local_inputs


def contents(packed):
    with zipfile.ZipFile(packed) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.slow
def test_installed_tuneyard_packs_the_files_that_the_clone_does(tmp_path):
    packed = zip_package(tmp_path)
    files = contents(packed)
    assert {"tuneyard/models/keras/trainer.py", "tuneyard/data/samples/weather.csv.gz"} <= {*files}
    own = [path for path in (ROOT / "tuneyard").rglob("*.*") if "__pycache__" not in path.parts]
    assert {path.relative_to(ROOT).as_posix() for path in own} <= {*files}

    with zipfile.ZipFile(packed) as archive:
        archive.extractall(tmp_path / "site")
    (tmp_path / "site/tuneyard/data/customers.csv").write_text("private")
    (tmp_path / "site/tuneyard/data/profile.html").write_text("private")
    (tmp_path / "again").mkdir()
    build = (
        "import pathlib, tuneyard.launch.sagemaker.packing as w; "
        "print(w.__file__); w.zip_package(pathlib.Path('../again'))"
    )
    used = subprocess.check_output([sys.executable, "-c", build], cwd=tmp_path / "site", text=True)
    assert used.startswith(str(tmp_path / "site"))
    assert contents(tmp_path / "again" / packed.name) == files


@pytest.mark.parametrize(
    ("kind", "backend", "framework", "other"),
    [("keras", "tensorflow", "tensorflow", "torch"), ("transformer", None, "torch", "tensorflow")],
)
def test_job_gets_these_versions_and_keeps_its_images_framework(kind, backend, framework, other):
    libraries = needed_libraries(family_named(kind), None, False, backend)
    lines = libraries.requirements
    assert libraries.framework == framework
    assert f"ray[default,tune]=={metadata.version('ray')}" in lines
    assert [line for line in lines if "==" not in line][0].startswith(framework)
    assert not any(line.startswith((other, "jax")) for line in lines)
    assert any(line.startswith("modelscope-hub==") for line in lines) == (kind == "transformer")


@pytest.mark.parametrize(("gpus", "jax"), [(0, "jax"), (0.5, "jax[cuda13]")])
def test_jax_job_runs_in_torchs_image_without_tensorflow(gpus, jax):
    libraries = needed_libraries(family_named("keras"), None, False, "jax", gpus)
    names = {line.partition("==")[0] for line in libraries.requirements}
    assert libraries.framework == "torch"
    assert {jax, "keras"} <= names and not any(name.startswith("tensorflow") for name in names)


def test_new_family_gets_the_libraries_that_it_names_and_no_framework():
    family = SimpleNamespace(data_flags=SourceFlags, libraries=lambda backend: ("hypothesis",))
    lines = needed_libraries(family, None, False).requirements
    assert f"hypothesis=={metadata.version('hypothesis')}" in lines
    assert not any(line.startswith(("torch", "tensorflow", "jax", "keras")) for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("imports", "image", "installed"),
    [
        ("transformers", "torch", {"torch", "transformers"}),
        ("keras, jax", "torch", {"jax", "keras"}),
        ("keras", "tensorflow", {"tensorflow", "keras"}),
        ("tensorflow, torch", "torch", {"tensorflow", "torch"}),
    ],
)
def test_own_trainable_gets_the_frameworks_that_it_imports(imports, image, installed, tmp_path):
    (tmp_path / "space.py").write_text(f"import {imports}\n")
    libraries = needed_libraries(None, tmp_path / "space.py", False)
    names = {Requirement(line).name for line in libraries.requirements}
    assert names & {"torch", "transformers", "tensorflow", "jax", "keras"} == installed
    assert libraries.framework == image


def test_libraries_that_the_users_files_import_are_installed_too(tmp_path, monkeypatch):
    (tmp_path / "space.py").write_text("import json, beside\nfrom tuneyard import SearchSpace\n")
    (tmp_path / "beside.py").write_text("def f():\n    import keras\n    from flask import app\n")
    libraries = needed_libraries(None, tmp_path / "space.py", own_image=False)
    assert libraries.framework == "tensorflow"
    assert libraries.for_user == [f"flask=={metadata.version('flask')}"]

    about = tmp_path / "site" / "inhouse-1.0.dist-info"
    about.mkdir(parents=True)
    (about / "METADATA").write_text("Name: inhouse\nVersion: 1.0\n")
    (about / "top_level.txt").write_text("inhouse\n")
    (about / "direct_url.json").write_text('{"url": "file:///src/inhouse"}')
    monkeypatch.syspath_prepend(about.parent)
    (tmp_path / "space.py").write_text("import inhouse\n")
    with pytest.raises(InputError, match="inhouse, which was not installed from a package index"):
        needed_libraries(None, tmp_path / "space.py", own_image=False)


def test_gated_model_is_refused_since_the_job_has_no_token(monkeypatch):
    def repo_info(self, name, token, **options):
        assert token is False
        return SimpleNamespace(gated=name == "org/gated")

    monkeypatch.setenv("HF_TOKEN", "hf_x")
    monkeypatch.setattr("huggingface_hub.HfApi.repo_info", repo_info)
    check_public({"model_name_or_path": "org/open", "dataset_name": "org/rows"})
    with pytest.raises(InputError, match="hf download org/gated"):
        check_public({"model_name_or_path": "org/gated"})


def test_folder_of_staged_rows_goes_with_its_test_rows_and_no_hidden_file(tmp_path):
    names = ["100/train/rows.arrow", "100/tuneyard.json", "test/rows.arrow"]
    for name in [*names, "100/.git/config", "200/train/rows.arrow"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text('{"format": 1, "kind": "staged"}')
    flags = {"data": str(tmp_path / "100"), "test": "s3://lab/t.csv", "preprocessor": "org/name"}
    inputs = local_inputs(flags, place("s3://lab/in"))
    assert inputs.flags == flags | {"data": "s3://lab/in/data/100"}
    assert inputs.files == {place(f"s3://lab/in/data/{name}"): tmp_path / name for name in names}
